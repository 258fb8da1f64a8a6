"""A UNet that segments images in half precision: the program behind `xentjax unet`."""
