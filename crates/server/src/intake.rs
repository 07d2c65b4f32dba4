//! Receives bodies, so that large or slow ones use up neither the memory nor the threads.

use std::{sync::Arc, thread::available_parallelism, time::Duration};

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::{body, failure::Failure};

/// A body of up to this size never waits for another, and is never refused because of one.
const SMALL_BYTES: usize = 256 << 10;
/// What all the larger ones may hold together.
const ROOM_BYTES: usize = 1 << 30;
/// A sender that keeps up this rate never runs out of time.
const LEAST_BYTES_PER_SECOND: u32 = 16 << 10;

pub struct Intake {
    room: Arc<Semaphore>,
    /// Work on a body takes a thread, and many times the body's size in memory.
    turns: Arc<Semaphore>,
    patience: Duration,
}

/// A large body's share of the memory and its turn, until this is dropped.
#[derive(Default)]
pub struct Share {
    room: Option<OwnedSemaphorePermit>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Intake {
    pub fn new(patience: Duration) -> Self {
        let cores = available_parallelism().map_or(1, usize::from);
        let [room, turns] = [ROOM_BYTES, cores.div_ceil(2)].map(Semaphore::new).map(Arc::new);
        Self { room, turns, patience }
    }

    /// Returns once the body may be worked on. It stops as soon as the body, or its declared
    /// length, passes the limit.
    pub async fn receive(&self, body: Body) -> Result<(Vec<u8>, Share), Failure> {
        if body.size_hint().lower() > body::MAX_BYTES as u64 {
            return Err(Failure::TooLarge);
        }
        let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
        let (mut share, mut due) = (Share::default(), Instant::now() + self.patience);
        while let Some(piece) = timeout_at(due, pieces.next()).await.or(Err(Failure::TooSlow))? {
            let piece = piece.map_err(|cause| body::refuse(format!("cannot be read: {cause}")))?;
            if bytes.len() + piece.len() > body::MAX_BYTES {
                return Err(Failure::TooLarge);
            }
            bytes.extend_from_slice(&piece);
            let size = piece.len() as u32;
            if bytes.len() > SMALL_BYTES {
                let more = self.room.clone().try_acquire_many_owned(size);
                let mut room = more.or(Err(Failure::QueueFull))?;
                share.room.take().into_iter().for_each(|earlier| room.merge(earlier));
                share.room = Some(room);
            }
            let earned = Duration::from_secs(size.into()) / LEAST_BYTES_PER_SECOND;
            due = (due + earned).min(Instant::now() + self.patience);
        }
        if bytes.len() > SMALL_BYTES {
            share.turn = self.turns.clone().acquire_owned().await.ok();
        }
        Ok((bytes, share))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn large_bodies_take_turns_and_share_their_room_while_small_ones_pass() {
        let [room, turns] = [2 * SMALL_BYTES + 2, 1].map(Semaphore::new).map(Arc::new);
        let intake = Intake { room, turns, patience: Duration::from_secs(60) };
        let receive = |bytes| Box::pin(intake.receive(vec![b' '; bytes].into()));
        let first = receive(SMALL_BYTES + 1).await.unwrap();
        let mut second = receive(SMALL_BYTES + 1);
        assert!(second.as_mut().now_or_never().is_none());
        assert!(matches!(receive(SMALL_BYTES + 1).await, Err(Failure::QueueFull)));
        assert!(receive(SMALL_BYTES).await.is_ok());
        drop(first);
        drop(second.await.unwrap());
        assert!(receive(2 * SMALL_BYTES).await.is_ok());
    }
}
