//! A scheduler on a thread of its own.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
};

use flume::{Receiver, Sender};

use crate::job::{Bounds, Job};
use crate::{Request, RequestError, Scheduler, Stream};

/// A handle to a running [`Scheduler`]. Clones share it, and it stops with its last handle or stream.
#[derive(Clone)]
pub struct Engine {
    bounds: Bounds,
    // Dropped first, so that the thread sees its inbox close before it is joined.
    inbox: Sender<Job>,
    _thread: Arc<JoinOnDrop>,
}

/// Makes sure that the device is let go of before the process ends or loads another model.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Engine {
    /// Starts the thread. It sleeps while there is nothing to do.
    pub fn spawn(scheduler: Scheduler) -> io::Result<Self> {
        let (inbox, jobs) = flume::unbounded();
        let bounds = scheduler.bounds();
        let builder = thread::Builder::new().name("volano-engine".to_owned());
        let thread = builder.spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| serve(scheduler, &jobs)));
            // After a panic, jobs left in the inbox would keep their streams waiting for ever.
            jobs.iter().for_each(drop);
        })?;
        Ok(Self { bounds, inbox, _thread: Arc::new(JoinOnDrop(Some(thread))) })
    }

    /// Queues a request, and returns at once.
    pub fn submit(&self, request: Request) -> Result<Stream, RequestError> {
        let (job, mut stream) = Job::new(request, self.bounds)?;
        stream.engine = Some(self.clone());
        // The thread reads its inbox for as long as there is a handle.
        let _ = self.inbox.send(job);
        Ok(stream)
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.bounds.context
    }

    /// How many token ids the model knows.
    pub fn vocabulary(&self) -> usize {
        self.bounds.vocabulary
    }
}

fn serve(mut scheduler: Scheduler, jobs: &Receiver<Job>) {
    while let Ok(job) = jobs.recv() {
        scheduler.enqueue(job);
        while !scheduler.is_idle() && !jobs.is_disconnected() {
            jobs.try_iter().for_each(|job| scheduler.enqueue(job));
            scheduler.tick();
        }
    }
}
