//! Errands: how a step that is already queued, perhaps as a graph, asks the host for something.
//!
//! A kernel writes a request into pinned memory and rings a bell. A thread on the host sees that,
//! writes a reply and answers the bell, for which a later kernel waits. Neither calls the driver,
//! and the kernel gives up after a time, so nothing can hang. `kernels/errand.cuh` has its side.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{error::Error, sync::Arc};

use crate::launch::{Argument, arguments};
use crate::resources::{Address, Region, Resources};
use crate::{compiler::Kernel, driver::Pinned};

/// How long a kernel waits for a reply.
const PATIENCE: Duration = Duration::from_secs(120);
/// The thread polls without a pause for this long after any sign of work.
const ALERT: Duration = Duration::from_millis(20);
/// Errands wait for a disk rather than compute. The global pool would not do: its threads may be
/// waiting for the device.
const THREADS: usize = 16;
/// The bell, with the rest of its cache line.
const BELL_WORDS: usize = 32;

/// Writes the reply to a request, and says whether that went well.
type Serve = dyn Fn(&[u32], &mut [u32]) -> bool + Send + Sync;

/// What the host does for one desk. The nth has the nth [`Region::Host`].
#[derive(Clone)]
pub(crate) struct Errand {
    request_words: usize,
    serve: Arc<Serve>,
}

/// Where kernels leave one kind of request, one at a time.
#[derive(Clone, Copy)]
pub(crate) struct Desk([Argument; 4]);

impl Desk {
    /// `words` are those of the largest request and of the largest reply. Parallel iterators in
    /// `serve` get the courier's threads.
    pub fn new(
        resources: &mut Resources,
        words: [usize; 2],
        serve: impl Fn(&[u32], &mut [u32]) -> bool + Send + Sync + 'static,
    ) -> Self {
        let [request_words, reply_words] = words.map(|words| words.next_multiple_of(BELL_WORDS));
        let bell = resources.region(Region::Host(4 * (BELL_WORDS + request_words + reply_words)));
        let after = |words: usize| -> Address { bell.plus(4 * (BELL_WORDS + words)) };
        resources.errands.push(Errand { request_words, serve: Arc::new(serve) });
        let ticket = resources.floats(&[0.0; 4]);
        Self(arguments![bell, after(0), after(request_words), ticket])
    }

    /// For a kernel that uses a desk.
    pub fn shape(kernel: Kernel) -> Kernel {
        kernel.defining("PATIENCE_NANOSECONDS", format_args!("{}ull", PATIENCE.as_nanos()))
    }

    /// The kernels' `Desk`.
    pub fn arguments(self) -> [Argument; 4] {
        self.0
    }
}

/// The thread that runs errands. It must outlive the kernels that ask for them.
pub(crate) struct Courier(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Courier {
    /// Without errands it starts no thread.
    pub fn start(
        mut errands: Vec<(Errand, Pinned<u32>)>,
    ) -> Result<Self, Box<dyn Error + Send + Sync>> {
        if errands.is_empty() {
            return Ok(Self(None));
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(THREADS);
        let pool = pool.thread_name(|index| format!("courier {index}")).build()?;
        let (sender, alerts) = sync_channel(1);
        let run = move || errands.iter_mut().map(|(errand, desk)| errand.run(desk)).sum();
        let thread = thread::Builder::new().spawn(move || pool.install(|| poll(run, alerts)))?;
        Ok(Self(Some((sender, thread))))
    }

    /// Tells it that requests may be coming.
    pub fn alert(&self) {
        _ = self.0.as_ref().map(|(sender, _)| sender.try_send(()));
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}

/// `run` returns how many errands it found. Pauses grow with the time since the last sign of work,
/// so a request that comes late in a long step is delayed by a small share of that step.
fn poll(mut run: impl FnMut() -> usize, alerts: Receiver<()>) {
    let mut last_work = Instant::now();
    loop {
        if run() > 0 {
            last_work = Instant::now();
        }
        let pause = (last_work.elapsed().saturating_sub(ALERT) / 64).min(Duration::from_secs(1));
        match alerts.recv_timeout(pause) {
            Ok(()) => last_work = Instant::now(),
            Err(RecvTimeoutError::Timeout) => thread::yield_now(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Errand {
    /// Answers the bell if it has rung, and returns how many requests that was.
    fn run(&self, desk: &mut Pinned<u32>) -> usize {
        let ([rung, answered, ..], rest) = desk.split::<BELL_WORDS>();
        let number = rung.load(Acquire) << 1;
        if answered.load(Relaxed) & !1 == number {
            return 0;
        }
        let (request, reply) = rest.split_at_mut(self.request_words);
        let went_well = catch_unwind(AssertUnwindSafe(|| (self.serve)(request, reply)));
        answered.store(number | u32::from(went_well.unwrap_or(false)), Release);
        1
    }
}
