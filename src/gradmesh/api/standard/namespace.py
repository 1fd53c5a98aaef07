"""The chapters' public names, as `gradmesh` exports them."""

from gradmesh.api.standard.constants import *
from gradmesh.api.standard.creation import *
from gradmesh.api.standard.datatypes import *
from gradmesh.api.standard.elementary import *
from gradmesh.api.standard.elementwise import *
from gradmesh.api.standard.exchange import *
from gradmesh.api.standard.indexing import *
from gradmesh.api.standard.manipulation import *
from gradmesh.api.standard.products import *
from gradmesh.api.standard.searching import *
from gradmesh.api.standard.statistics import *
from gradmesh.api.standard.summation import *
