"""Kinds of primitive, by name. One that is in no table gets each tool's cautious default."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each entry of the result is computed from the operands' entries at the same position.
ARITHMETIC = _names(
    """
    add add_any sub mul div rem fma fmuladd pow integer_pow square one_minus_square sqrt rsqrt
    cbrt exp exp2 expm1 log log1p log2 logistic tanh sin cos tan asin acos atan atan2 sinh cosh
    asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac
    bessel_i0e bessel_i1e regularized_incomplete_beta
    """
)

# The same, but each entry of the result is one of those entries, give or take its sign.
PICKS = _names("max min clamp neg abs")

CASTS = _names("convert_element_type reduce_precision")

ELEMENTWISE = ARITHMETIC | PICKS | CASTS | _names("floor ceil round")

# These change an array's type or its place, and none of its entries.
IDENTITIES = _names("pvary stage device_put new_ref freeze")

# Each entry of the result is a copy of an entry, chosen without looking at floating-point values.
MOVES = _names(
    """
    select_n reshape squeeze transpose rev slice dynamic_slice dynamic_update_slice concatenate
    split stack unstack pad copy stop_gradient name optimization_barrier sharding_constraint
    reshard ppermute all_to_all
    """
)

# Moves that may copy an entry many times, so that their gradient is a sum.
REPEATS = _names("broadcast_in_dim tile gather all_gather")

# Each entry of the result is the largest or the smallest of several.
EXTREMES = _names("reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin")

ACCUMULATIONS = _names(
    """
    reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp
    psum psum_invariant reduce_scatter
    """
)

MATMULS = _names("dot_general conv_general_dilated ragged_dot_general")

LINEAR_ALGEBRA = _names(
    """
    cholesky cholesky_update triangular_solve tridiagonal_solve lu qr geqrf householder_product
    svd eigh eig schur hessenberg tridiagonal
    """
)
