//! Threads that share out the tasks of one op after another.
//!
//! An op lasts microseconds, so threads spin between ops. A job waits for its tasks rather than for
//! its threads, and a thread that has spun for long sleeps. So an idle pool costs nothing, and a
//! thread that lost its core to another process can take over the core of one that waits for it.

use std::{
    any::Any,
    hint, io,
    num::NonZeroUsize,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a thread spins before it sleeps.
const PATIENCE: Duration = Duration::from_micros(300);

/// Elements that are not worth handing to another thread.
pub(crate) const GRAIN: usize = 8192;
/// More than any machine has cores, and far fewer than would exhaust it.
const MAX_THREADS: usize = 1024;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(Range<usize>) + Sync),
}

#[derive(Default)]
struct Shared {
    threads: usize,
    /// Valid while `unfinished` is above zero.
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    closing: AtomicBool,
    job_posted: Signal,
    job_finished: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// The calling thread is one of the `threads`.
    pub fn new(threads: NonZeroUsize) -> io::Result<Self> {
        if threads.get() > MAX_THREADS {
            let advice = format!("the limit is {MAX_THREADS}, and one for each core is fastest");
            return Err(io::Error::other(advice));
        }
        let shared = Arc::new(Shared { threads: threads.get(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new() };
        for _ in 1..threads.get() {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name("volano-cpu".to_owned());
            pool.workers.push(builder.spawn(move || shared.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.threads
    }

    /// Calls `work` on ranges that hold each of `0..tasks` once, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(Range<usize>) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return work(0..tasks);
        }
        let shared = &*self.shared;
        let job = Job { tasks, work: &work };
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        shared.unfinished.store(tasks, SeqCst);
        shared.unclaimed.store(tasks, SeqCst);
        shared.job_posted.notify();
        shared.work();
        shared.job_finished.wait_until(|| shared.unfinished.load(SeqCst) == 0);
        if let Some(payload) = lock(&shared.panic).take() {
            panic::resume_unwind(payload);
        }
    }

    /// Calls `work` on each item.
    pub fn for_each<T: Send>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(&mut T) + Sync,
    ) {
        let items: Vec<_> = items.into_iter().map(Mutex::new).collect();
        self.run(items.len(), |tasks| items[tasks].iter().for_each(|item| work(&mut lock(item))));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.job_posted.notify();
        for worker in self.workers.drain(..) {
            // Workers hand their panics to `run`, so there is nothing to learn here.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self) {
        while !self.closing.load(SeqCst) {
            self.work();
            self.job_posted
                .wait_until(|| self.unclaimed.load(SeqCst) > 0 || self.closing.load(SeqCst));
        }
    }

    /// Claims long runs of tasks first, which stream well, and short ones last, which end together.
    fn work(&self) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, claim) {
            // SAFETY: the claimed tasks are unfinished, so `run` is still waiting, job in hand.
            let job = unsafe { &*self.job.load(SeqCst) };
            let (first, count) = (job.tasks - left, share(left));
            let work = AssertUnwindSafe(|| (job.work)(first..first + count));
            if let Err(payload) = panic::catch_unwind(work) {
                *lock(&self.panic) = Some(payload);
            }
            if self.unfinished.fetch_sub(count, SeqCst) == count {
                self.job_finished.notify();
            }
        }
    }
}

/// A condition variable that spins first, and is free to notify while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        let mut start = Instant::now();
        while !ready() {
            hint::spin_loop();
            if start.elapsed() > PATIENCE {
                self.sleepers.fetch_add(1, SeqCst);
                let guard = lock(&self.mutex);
                if !ready() {
                    drop(self.wake.wait(guard));
                }
                self.sleepers.fetch_sub(1, SeqCst);
                // Spin afresh even if others have finished that job: the next is on its way.
                start = Instant::now();
            }
        }
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.wake.notify_all();
        }
    }
}

/// Locks a mutex whose contents a panic cannot leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> Pool {
        Pool::new(NonZeroUsize::new(4).unwrap()).unwrap()
    }

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = pool();
        for tasks in 0..300 {
            let mut runs = vec![0; tasks];
            pool.for_each(&mut runs, |count| **count += 1);
            assert_eq!(runs, vec![1; tasks]);
            if tasks % 50 == 0 {
                thread::sleep(10 * PATIENCE);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = pool();
        let failing = AssertUnwindSafe(|| pool.for_each(0..64, |task| assert_ne!(*task, 40)));
        assert!(panic::catch_unwind(failing).is_err());
        let done = AtomicUsize::new(0);
        pool.run(64, |tasks| _ = done.fetch_add(tasks.len(), SeqCst));
        assert_eq!(done.into_inner(), 64);
    }
}
