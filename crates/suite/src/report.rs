//! Gathers failures, so that one run on scarce hardware tells everything.

use std::{
    error::Error,
    fmt::{Debug, Display},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// The result of anything that can fail a case.
pub type Checked<T = ()> = Result<T, Box<dyn Error>>;

/// The most failures that are told of one program, or of any case within it.
const MOST_TOLD: usize = 3;

/// The failures among the cases of a test, or of another case.
#[derive(Default)]
pub struct Report {
    failures: Vec<String>,
}

impl Report {
    /// Runs a test, and panics at its end if any case failed.
    pub fn run(name: String, test: impl FnOnce(&mut Self) -> Checked) {
        let failures = Self::gather(test);
        assert!(
            failures.is_empty(),
            "{} failed on {name}:\n{}",
            failures.len(),
            failures.join("\n")
        );
    }

    /// Runs a case. Its error or panic is noted, and the test goes on.
    pub fn case(&mut self, name: impl Display, case: impl FnOnce(&mut Self) -> Checked) {
        let failures = Self::gather(case);
        match failures.as_slice() {
            [] => {}
            [only] => self.failures.push(format!("{name}: {only}")),
            many => {
                let told = many[..many.len().min(MOST_TOLD)].join("\n").replace('\n', "\n  ");
                self.failures.push(format!("{name}: {} failed\n  {told}", many.len()));
            }
        }
    }

    /// Notes a failure. The first ones are those that are told.
    pub fn fail(&mut self, failure: String) {
        self.failures.push(failure);
    }

    fn gather(case: impl FnOnce(&mut Self) -> Checked) -> Vec<String> {
        let mut report = Self::default();
        let result = catch_unwind(AssertUnwindSafe(|| case(&mut report)));
        if let Err(error) = result.unwrap_or_else(|_| Err("it panicked".into())) {
            report.failures.insert(0, error.to_string());
        }
        report.failures
    }
}

pub fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(problem().into()) }
}

/// Names the first difference between two lists.
pub fn same<T: PartialEq + Debug>(what: &str, got: &[T], expected: &[T]) -> Checked {
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        ensure(got == expected, || format!("{what}[{index}] is {got:?}, not {expected:?}"))?;
    }
    let (got, expected) = (got.len(), expected.len());
    ensure(got == expected, || format!("{what} has {got} items, not {expected}"))
}
