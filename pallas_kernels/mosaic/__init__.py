"""What the kernels share: launching, layouts, pipelines, inline PTX and the interpreter."""
