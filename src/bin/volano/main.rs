//! The `volano` command. Results go to standard output, and everything else to standard error.

mod attachments;
mod bench;
mod failure;
mod inspect;
mod interactive;
mod loading;
mod reply;
mod run;
mod serve;
mod streamed;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

use failure::Failure;

/// Runs open-weight language models on the CPU or a GPU.
#[derive(Parser)]
#[command(name = "volano", version)]
enum Command {
    /// Answer a prompt, or chat
    Run(run::Run),
    /// Serve the OpenAI and Anthropic APIs over HTTP
    Serve(serve::Serve),
    /// Time prefill and decode
    Bench(bench::Bench),
    /// Show a model's formats, memory plan and ops without loading it
    Inspect(inspect::Inspect),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Serve(serve) => serve.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Inspect(inspect) => inspect.execute(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::SUCCESS
        }
        Err(failure) => {
            failure.report();
            ExitCode::FAILURE
        }
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
