"""The verbs that read a source: `load` and `inspect`."""

import click

weights_option = click.option(
    "--weights", metavar="SOURCE", help="A checkpoint, for a .pt2 that holds no weights."
)
dtype_option = click.option(
    "--dtype", metavar="T", help="Convert a checkpoint to bfloat16, float16, float32 or float64."
)
key_option = click.option(
    "--key", metavar="A.B", help="Which part of a trainer's checkpoint to take, such as ema."
)
variant_option = click.option(
    "--variant", metavar="V", help="Which of a folder's variants to take, such as fp16."
)
subfolder_option = click.option(
    "--subfolder", metavar="DIR", help="Which subfolder to take, such as unet."
)
