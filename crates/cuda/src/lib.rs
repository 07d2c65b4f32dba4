//! Volano's CUDA back end.
