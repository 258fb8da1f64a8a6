"""What the losses share: labels, masks, weights, reductions and argument checks."""
