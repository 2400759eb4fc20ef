"""Generate text with the engine in the folder beside this file.

python examples/generate.py --prompt "What is a rotary embedding?" --prompt "Name three rivers."
"""

import runpy

if __name__ == "__main__":
    runpy.run_module("engine", run_name="__main__")
