"""Private: the benchmarks behind `dsv4 bench`. `workloads.py` lists them by name.

A kernel's benchmark is a `measure.Workload`, in the file of its op. Those of whole models are functions that return
their results as JSON's types. The benchmarks' names and their results' keys are public.
"""

__all__: list[str] = []
