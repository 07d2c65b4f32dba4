//! The command and the library, used as their users would.

mod bad_input;
mod bench;
mod help;
mod images;
mod inspect;
mod library;
mod plan;
mod run;
mod scratch;
mod serve;
