//! Gathers failures, so that one run on scarce hardware tells everything.

use std::{
    error::Error,
    fmt::{Debug, Display},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// The result of anything that can fail a case.
pub type Checked<T = ()> = Result<T, Box<dyn Error>>;

/// The failures of one test, each under the names of the cases around it.
#[derive(Default)]
pub struct Report {
    path: String,
    failures: Vec<String>,
}

impl Report {
    /// Runs a test, and panics at its end if any case failed.
    pub fn run(name: String, test: impl FnOnce(&mut Self) -> Checked) {
        let mut report = Self::default();
        report.case(name, test);
        let Self { failures, .. } = report;
        assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
    }

    /// Runs a case. Its error or panic is noted, and the test goes on.
    pub fn case(&mut self, name: impl Display, case: impl FnOnce(&mut Self) -> Checked) {
        let outer = self.path.len();
        self.path += &format!("{name}: ");
        let result = catch_unwind(AssertUnwindSafe(|| case(self)));
        if let Err(error) = result.unwrap_or_else(|_| Err("it panicked".into())) {
            self.failures.push(format!("{}{error}", self.path));
        }
        self.path.truncate(outer);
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
