"""Private: checkpoints in DeepSeek's release format, in and out.

Loading goes through `source` (a folder, or the `hub`), `survey` (the headers against the config) and `transfer` (the
bytes onto the devices). `save` writes through `atomic`. `names` maps the model's variables to the checkpoint's tensors.
"""

__all__: list[str] = []
