//! Volano runs open-weight language models.
