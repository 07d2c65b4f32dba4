//! Launches that come again and again, captured so that each time costs the host one call.

use std::collections::HashMap;

use crate::driver::{Graph, Stream};
use crate::{CudaError, launch::Launch, loaded::Loaded, pass::Pass};

/// A graph takes a few megabytes and a few milliseconds to make. Past this many, all are dropped.
const MOST_GRAPHS: usize = 128;

/// How often a step with drafts is launched kernel by kernel before it gets a graph. As acceptance
/// rises, a request passes through sizes that it may never have again.
const PATIENCE: usize = 4;

/// All that some launches depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Decode { pass: Pass, outputs: usize },
    Round { pass: Pass, is_first: bool },
}

/// For each work, how often it has come, and its graph.
#[derive(Default)]
pub(crate) struct Graphs(HashMap<Work, (usize, Option<Graph>)>);

impl Graphs {
    pub fn queue(
        &mut self,
        stream: &mut Stream,
        loaded: &Loaded,
        work: Work,
        launches: impl Fn() -> Vec<Launch>,
    ) -> Result<(), CudaError> {
        if self.0.len() > MOST_GRAPHS {
            self.0.clear();
        }
        let (uses, graph) = self.0.entry(work).or_default();
        *uses += 1;
        let queue = |stream: &Stream| loaded.queue(stream, &launches());
        let has_drafts = matches!(work, Work::Decode { pass, .. } if !pass.is_disjoint);
        match graph {
            Some(graph) => stream.replay(graph),
            None if has_drafts && *uses <= PATIENCE => queue(stream),
            None => {
                let captured = graph.insert(stream.capture(queue)?);
                stream.replay(captured)
            }
        }
    }
}
