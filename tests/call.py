"""Call a function of a test module: `call.py FILE NAME [LITERAL ...]`."""

import ast
import runpy
import sys

file, name, *arguments = sys.argv[1:]
runpy.run_path(file)[name](*map(ast.literal_eval, arguments))
sys.stdout.write("returned\n")
