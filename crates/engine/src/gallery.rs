//! Images' vectors: made by the tower on a thread of its own, and kept while there is room.

use std::{
    collections::{HashSet, VecDeque},
    io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
    time::Duration,
};

use flume::{Receiver, Sender};
use volano_program::{BackendError, Embedding, Encoder, Tower};

use crate::engine::JoinOnDrop;
use crate::images::Identity;
use crate::{EngineError, Image};

/// How long a scheduler with nothing else to do waits for the tower before it looks for new work.
const PATIENCE: Duration = Duration::from_millis(2);

type Vectors = Arc<[f32]>;

/// A loaded tower, and the vectors of the images that it saw last.
pub struct Gallery {
    pub(crate) most_tokens: usize,
    width: usize,
    /// The tokens whose vectors it may keep.
    budget: usize,
    /// Least recently used first.
    kept: VecDeque<(Identity, Vectors)>,
    /// The tower gets one image at a time, so that none is encoded for a request that has left.
    encoding: Option<Identity>,
    // Dropped first, so that the thread sees its orders end before it is joined.
    orders: Sender<Image>,
    results: Receiver<Result<Vectors, EngineError>>,
    _thread: JoinOnDrop,
}

impl Gallery {
    /// The bytes of vectors that it keeps unless [`Self::with_budget`] says otherwise.
    pub const BUDGET: usize = 512 << 20;

    /// Starts the thread for an `encoder` that was loaded with `tower`.
    pub fn spawn(mut encoder: Box<dyn Encoder>, tower: &Tower) -> io::Result<Self> {
        let ((orders, ordered), (done, results)) = (flume::unbounded(), flume::unbounded());
        let width = tower.output_width();
        let thread = thread::Builder::new().name("volano-tower".to_owned()).spawn(move || {
            for image in ordered {
                let work = AssertUnwindSafe(|| encode(&mut *encoder, &image, width));
                let panicked = |_| Err(EngineError::Image("the tower met a bug".to_owned()));
                let _ = done.send(catch_unwind(work).unwrap_or_else(panicked));
            }
        })?;
        let gallery = Self {
            most_tokens: tower.tiling().most_tokens,
            width,
            budget: 0,
            kept: VecDeque::new(),
            encoding: None,
            orders,
            results,
            _thread: JoinOnDrop(Some(thread)),
        };
        Ok(gallery.with_budget(Self::BUDGET))
    }

    /// One that keeps `bytes` of vectors, or more while a single chunk needs more.
    #[must_use]
    pub fn with_budget(self, bytes: usize) -> Self {
        Self { budget: bytes / size_of::<f32>() / self.width, ..self }
    }

    pub(crate) fn has(&self, image: &Image) -> bool {
        self.place(image).is_some()
    }

    /// What stands in for the tokens of `image` in a row over `positions`, if it has its vectors.
    pub(crate) fn embedding(
        &mut self,
        image: &Image,
        positions: Range<usize>,
    ) -> Option<Embedding> {
        let entry = self.kept.remove(self.place(image)?)?;
        let mut vectors = entry.1.clone();
        self.kept.push_back(entry);
        let (start, end) = (image.start.max(positions.start), image.end().min(positions.end));
        if end - start < image.tokens() {
            vectors =
                vectors[(start - image.start) * self.width..][..(end - start) * self.width].into();
        }
        Some(Embedding { start: start - positions.start, vectors })
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.encoding.is_some()
    }

    /// Takes what the tower has finished, for which it `waits` a moment if asked to.
    pub(crate) fn collect(&mut self, waits: bool) -> Result<(), (Identity, EngineError)> {
        let Some(identity) = self.encoding else { return Ok(()) };
        let patience = if waits { PATIENCE } else { Duration::ZERO };
        let Ok(result) = self.results.recv_timeout(patience) else { return Ok(()) };
        self.encoding = None;
        self.kept.push_back((identity, result.map_err(|error| (identity, error))?));
        Ok(())
    }

    /// Starts on the most urgent of the `wanted` images that it lacks, if dropping less urgent ones
    /// makes room. A lower key is more urgent, and all that share the lowest are needed together.
    pub(crate) fn order<K: Ord + Copy>(&mut self, mut wanted: Vec<(K, &Image)>) {
        wanted.sort_by_key(|&(key, _)| key);
        let (mut due, mut tokens, mut missing) = (HashSet::new(), 0, None);
        for &(key, image) in &wanted {
            if !due.contains(&image.identity()) {
                tokens += image.tokens();
                if tokens > self.budget && key != wanted[0].0 {
                    break;
                }
                due.insert(image.identity());
                missing = missing.or_else(|| (!self.has(image)).then_some(image));
            }
        }
        let Some(image) = missing else { return };
        let held: usize = self.kept.iter().map(|(_, vectors)| vectors.len() / self.width).sum();
        let mut excess = (held + image.tokens()).saturating_sub(self.budget);
        self.kept.retain(|(identity, vectors)| {
            let stays = excess == 0 || due.contains(identity);
            if !stays {
                excess = excess.saturating_sub(vectors.len() / self.width);
            }
            stays
        });
        self.encoding = Some(image.identity());
        // The thread reads its orders for as long as there is a gallery.
        let _ = self.orders.send(image.clone());
    }

    fn place(&self, image: &Image) -> Option<usize> {
        self.kept.iter().rposition(|(identity, _)| *identity == image.identity())
    }
}

fn encode(encoder: &mut dyn Encoder, image: &Image, width: usize) -> Result<Vectors, EngineError> {
    let picture = (image.source)().map_err(EngineError::Image)?;
    match encoder.encode(&picture) {
        Ok(vectors) if vectors.len() == image.tokens() * width => Ok(vectors.into()),
        Ok(_) => {
            Err(EngineError::Image("its picture does not have the size of its grid".to_owned()))
        }
        Err(error @ BackendError::Device(_)) => Err(EngineError::Device(Arc::new(error))),
        Err(error) => Err(EngineError::Image(error.to_string())),
    }
}
