"""What each feature costs in CPU, and whether twice the input costs more than twice as much.

`case.py` says what a case is and `setups.py` how one is measured. `calls.py` and `samples.py` are
what cases are written with, and `tables.py` prints. Each other module has the cases of one table.
"""
