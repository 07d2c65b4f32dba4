//! All that the engine knows of hardware.

use std::{error::Error, time::Duration};

use crate::{
    Encoder, ExpertBudget, ExpertFootprint, Holder, Mask, Outcome, Program, Sequence,
    SequenceError, SlotId, Step, StepError, TokenId, Tower, Traffic, WeightError,
};

/// The sizes that a back end allocates for, once, at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Sequences at a time.
    pub slots: usize,
    /// Cache pages, shared by all sequences.
    pub pages: usize,
    /// Cache pages for the layers that have a window.
    pub window_pages: usize,
    /// Copies of a sequence's recurrent state, beside those in the slots.
    pub snapshots: usize,
    /// The longest sequence.
    pub context: usize,
    /// The most prompt tokens in a step.
    pub prompt_tokens: usize,
    /// The most tokens with logits in a step, and the most generated ones. At least `slots`.
    pub outputs: usize,
    /// The most steps that have been submitted and not yet received.
    pub queued_steps: usize,
    /// Room for routed experts, if they are not all to be resident. A drafter's always are.
    pub experts: Option<ExpertBudget>,
}

/// What a program would cost on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Bytes of repacked weights, without routed experts if [`Capacity::experts`] is set.
    pub weights: u64,
    /// Bytes of activations, logits and slots, with their recurrent state.
    pub scratch: u64,
    /// Bytes of each cache page.
    pub page: u64,
    /// Bytes of each of the pages for layers with a window.
    pub window_page: u64,
    /// Bytes of each snapshot.
    pub snapshot: u64,
    /// What caches of routed experts would cost. It is all zero if none can be streamed.
    pub experts: ExpertFootprint,
    /// Kernel launches or thread hand-overs for a token of one sequence.
    pub launches: usize,
}

/// How far a load has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`done` of `total`, in the variant's unit")]
pub enum LoadProgress {
    /// Kernels being compiled.
    Kernels { done: usize, total: usize },
    /// Bytes of weights in place.
    Weights { done: u64, total: u64 },
}

/// Hears how a load goes, from any of its threads.
pub type Progress<'a> = &'a (dyn Fn(LoadProgress) + Sync);

/// Hardware that can run programs.
pub trait Device: Send + Sync {
    /// What to call it, such as `cuda:0 (NVIDIA H100)`.
    fn name(&self) -> String;

    /// Whether it is the host's own processor, so that its weights count as the process's memory.
    fn is_host(&self) -> bool {
        false
    }

    /// The bytes that a load could take now.
    fn free_memory(&self) -> Result<u64, BackendError>;

    /// The sizes that suit this hardware. The memory plan lowers them to fit, and sets `pages` and
    /// `context`, for which these are upper bounds on what it takes unasked.
    fn preferred_capacity(&self) -> Capacity;

    /// What [`Self::load`] would allocate. It reads no weights, and leaves out pages, snapshots and
    /// the slots of experts.
    fn footprint(&self, program: &Program, capacity: &Capacity) -> Result<Footprint, BackendError>;

    /// Repacks the program's weights and prepares its kernels.
    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Backend>, BackendError>;

    /// The bytes that [`Self::load_tower`] would allocate.
    fn tower_footprint(&self, tower: &Tower) -> Result<u64, BackendError>;

    /// Repacks a tower's weights and prepares its kernels.
    fn load_tower(
        &self,
        tower: &Tower,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Encoder>, BackendError>;
}

/// A loaded program, behind a queue.
///
/// Calls take effect in the order in which they are made, and only [`Self::receive`],
/// [`Self::drafts`] and [`Self::logits`] wait for the device. Each step is one `forward`, one
/// `sample` before the next `forward`, and some time later one `receive`.
pub trait Backend: Send {
    /// Gives a slot to a new sequence, and clears its done flag.
    fn admit(&mut self, slot: SlotId, sequence: &Sequence) -> Result<(), BackendError>;

    /// Copies recurrent state, between steps. A slot that receives it goes on from the position
    /// that its first owner had reached, and needs that owner's pages up to there.
    fn copy_state(&mut self, from: Holder, to: Holder) -> Result<(), BackendError>;

    /// Queues a step's forward pass.
    fn forward(&mut self, step: &Step) -> Result<(), BackendError>;

    /// Between `forward` and `sample`, waits for the drafts of an [`crate::Input::Drafted`] row,
    /// on which its masks depend. Those of a row that does nothing are arbitrary.
    fn drafts(&mut self, row: usize) -> Result<Vec<TokenId>, BackendError>;

    /// Queues the sampler for the last forward pass. It is a call of its own so that the host can
    /// work out a grammar's masks while that pass runs.
    fn sample(&mut self, masks: &[Mask]) -> Result<(), BackendError>;

    /// Waits for the oldest sampled step, and returns an outcome for each of its rows.
    fn receive(&mut self) -> Result<Vec<Outcome>, BackendError>;

    /// Waits for the last forward pass, and returns the logits of each of its outputs in turn.
    /// Those of a row that did nothing are arbitrary.
    fn logits(&mut self) -> Result<Vec<f32>, BackendError>;

    /// Whether a position gets the same bits as either [`crate::Kind`], so that a later prompt may
    /// reuse what a reply computed.
    fn kinds_agree(&self) -> bool {
        false
    }

    /// Roughly what another generated token adds to a step of one, as a share of that step, if it
    /// needs no other weights. The default suits a few cores of a CPU.
    fn token_cost(&self) -> f32 {
        0.1
    }

    /// How many of `rows` decoding sequences give the most tokens a second, and none only of none.
    /// A step can cost so much more just past some size that it is better for them to take turns.
    fn worthwhile_rows(&self, rows: usize) -> usize {
        rows
    }

    /// What its caches of experts have done, which is nothing if it has none. It does not wait.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Runs the last step's work again, to time each kind of op in it. This spoils the state of
    /// that step's sequences. A back end without timers returns nothing.
    fn profile(&mut self) -> Result<Vec<Timing>, BackendError> {
        Ok(Vec::new())
    }
}

/// What the ops of one description took in a step.
#[derive(Clone, Debug)]
pub struct Timing {
    /// How the ops display, `sample` for the sampler, or a name for other work.
    pub name: String,
    /// All of them together.
    pub time: Duration,
}

/// A back end could not do as asked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BackendError {
    #[error("{device} cannot run the {op} op: {reason}")]
    Unsupported { device: String, op: &'static str, reason: String },
    #[error("{device} has no room for another {bytes} bytes")]
    OutOfMemory { device: String, bytes: u64 },
    #[error(transparent)]
    Weights(#[from] WeightError),
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    #[error(transparent)]
    Step(#[from] StepError),
    /// The device failed, and cannot be used again.
    #[error(transparent)]
    Device(Box<dyn Error + Send + Sync>),
}
