//! The `volano` command. Results go to standard output, and everything else to standard error.

mod attachments;
mod bench;
mod examples;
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

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use failure::Failure;

/// Runs open-weight language models on the CPU or a GPU.
#[derive(Parser)]
#[command(name = "volano", version, after_help = examples::VOLANO)]
enum Command {
    /// Answer a prompt, or chat
    #[command(after_help = examples::RUN)]
    Run(run::Run),
    /// Serve the OpenAI and Anthropic APIs over HTTP, and a chat page
    #[command(after_help = examples::SERVE)]
    Serve(serve::Serve),
    /// Time prefill and decode
    #[command(after_help = examples::BENCH)]
    Bench(bench::Bench),
    /// Show a model's formats, memory plan and ops without loading it
    #[command(after_help = examples::INSPECT)]
    Inspect(inspect::Inspect),
    /// Print the script that lets a shell complete commands and flags
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Serve(serve) => serve.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Inspect(inspect) => inspect.execute(),
        Command::Completions { shell } => complete(shell),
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

fn complete(shell: Shell) -> Result<(), Failure> {
    // Given standard output itself, this would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "volano", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
