"""Arrays that look at part of another: a shared cell, and the steps from it to the part."""
