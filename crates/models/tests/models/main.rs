//! Whole models against transformers, on the fixtures of `scripts/make_fixtures.py`.

mod bad_input;
mod fixture;
mod formats;
mod heads;
mod quantized;
mod served;
mod towers;
mod transformers;
