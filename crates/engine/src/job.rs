//! An accepted request: all of it that outlives a pre-emption, and the events that it sends.

use std::sync::{Arc, Mutex, PoisonError};
use std::{ops::Range, time::Instant};

use flume::Sender;
use volano_program::{PAGE_TOKENS, Sequence, Token, TokenId};

use crate::cache::{Contents, Hints};
use crate::constraint::Masks;
use crate::guide::Guide;
use crate::images::Images;
use crate::layout::{Layout, round_down};
use crate::speculation::{Acceptance, Evidence};
use crate::status::Ticket;
use crate::stream::Item;
use crate::{
    Drafts, EngineError, Event, Finish, FinishReason, Image, Request, RequestError, Statistics,
    Stream,
};

/// What the model and the device allow a request.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub context: usize,
    pub vocabulary: usize,
    pub layout: Layout,
    /// The most tokens of an image. Without a tower, zero.
    pub image_tokens: usize,
    /// The most tokens in a chunk that cannot be cut, and in one that is scored too.
    pub chunk: usize,
    pub scored_chunk: usize,
    /// Whether the positions of a reply can stand for those of a prompt.
    pub shares_replies: bool,
    /// Set if the device can make drafts.
    pub evidence: Option<Evidence>,
}

/// A running sequence whose prompt starts like that of a waiting job.
#[derive(Clone, Copy)]
pub(crate) struct Leader {
    pub rank: u64,
    /// Where the pages that they have in common end.
    pub position: usize,
}

pub(crate) struct Job {
    /// Always ready to be admitted: its reply grows and its budget shrinks with each token.
    pub sequence: Sequence,
    pub images: Images,
    /// The prompt's positions that have yet to be scored.
    pub unscored: Range<usize>,
    pub hints: Hints,
    /// The sequence that it last chose to wait for.
    pub leader: Option<Leader>,
    /// If it has lacked pages, the rank of the first sequence that may have passed it.
    pub passed_from: Option<u64>,
    pub acceptance: Option<Acceptance>,
    pub guide: Option<Guide>,
    drafts: Arc<Mutex<Drafts>>,
    /// The positions that it may share with others.
    shareable: usize,
    /// What it means when the budget runs out.
    limit: FinishReason,
    /// The prompt tokens that have been reported as read.
    prefilled: usize,
    cached_tokens: usize,
    preemptions: usize,
    /// `None` once the last event is sent.
    listener: Option<(Sender<Item>, Ticket)>,
    submitted_at: Instant,
    admitted_at: Option<Instant>,
    prefilled_at: Option<Instant>,
}

impl Job {
    /// Checks a request, and only then asks for its ticket.
    pub fn new(
        request: Request,
        bounds: Bounds,
        ticket: impl FnOnce() -> Result<Ticket, RequestError>,
    ) -> Result<(Self, Stream), RequestError> {
        let Request { prompt, sampling, bans, end_tokens, alternatives, .. } = request;
        let (tokens, context) = (prompt.len(), bounds.context);
        if tokens == 0 {
            return Err(RequestError::EmptyPrompt);
        }
        let room =
            context.checked_sub(tokens).ok_or(RequestError::PromptTooLong { tokens, context })?;
        let (budget, limit) = match request.max_tokens {
            Some(asked) if asked <= room => (asked, FinishReason::MaxTokens),
            _ => (room, FinishReason::ContextFull),
        };
        let (reply, budget) = (Vec::new(), budget as u32);
        let sequence = Sequence { sampling, prompt, reply, bans, end_tokens, budget, alternatives };
        sequence.validate(bounds.vocabulary)?;
        let images = Images::new(request.images, tokens, bounds.image_tokens, bounds.layout)?;
        let most = if request.prompt_logprobs { bounds.scored_chunk } else { bounds.chunk };
        if images.longest_chunk() > most {
            return Err(RequestError::ImageTooLong { tokens: images.longest_chunk(), most });
        }

        let (sender, receiver) = flume::unbounded();
        let drafts = Arc::<Mutex<Drafts>>::default();
        let job = Self {
            acceptance: bounds.evidence.map(|evidence| Acceptance::new(evidence, &sequence)),
            drafts: drafts.clone(),
            sequence,
            images,
            unscored: 0..if request.prompt_logprobs { tokens - 1 } else { 0 },
            hints: Hints::new(request.boundaries, request.fork, tokens),
            leader: None,
            passed_from: None,
            guide: request.constraint.map(Guide::new),
            shareable: if bounds.shares_replies { context } else { tokens },
            limit,
            prefilled: 0,
            cached_tokens: 0,
            preemptions: 0,
            listener: Some((sender, ticket()?)),
            submitted_at: Instant::now(),
            admitted_at: None,
            prefilled_at: None,
        };
        Ok((job, Stream::new(receiver, drafts)))
    }

    /// The tokens that the host knows: the prompt and the reply so far.
    pub fn known(&self) -> usize {
        self.sequence.prompt.len() + self.sequence.reply.len()
    }

    /// One of those that are [`Self::known`].
    pub fn token(&self, position: usize) -> TokenId {
        let Sequence { prompt, reply, .. } = &self.sequence;
        *prompt.get(position).unwrap_or_else(|| &reply[position - prompt.len()])
    }

    /// The most positions that it will ever compute. A reply's last token is not fed back.
    pub fn most_positions(&self) -> usize {
        self.known() + (self.sequence.budget as usize).saturating_sub(1)
    }

    /// The positions before the first whose logits it needs.
    pub fn skippable(&self) -> usize {
        if self.unscored.is_empty() { self.known() - 1 } else { self.unscored.start }
    }

    /// What is on each whole page in `positions` that it may share. They start between pages.
    pub fn shareable_pages(&self, positions: Range<usize>) -> impl Iterator<Item = Contents> {
        let pages = positions.start / PAGE_TOKENS..positions.end.min(self.shareable) / PAGE_TOKENS;
        pages.map(|page| page * PAGE_TOKENS).map(move |start| {
            let images = self.images.within(start..start + PAGE_TOKENS);
            Contents {
                tokens: std::array::from_fn(|index| self.token(start + index)),
                images: images.iter().map(Image::placement).collect(),
            }
        })
    }

    /// How far it could skip on the pages of `other`'s prompt, if that is beyond `least`.
    pub fn shared_with(&self, other: &Self, least: usize) -> Option<usize> {
        let (own, others) = (&self.sequence.prompt, &other.sequence.prompt);
        let most = self.skippable().min(own.len()).min(others.len());
        let most = round_down(most.min(self.images.parting_from(&other.images)), PAGE_TOKENS);
        if most <= least {
            return None;
        }
        let pages = own[..most].chunks(PAGE_TOKENS).zip(others.chunks(PAGE_TOKENS));
        let shared = pages.take_while(|(own, others)| own == others).count() * PAGE_TOKENS;
        Some(self.images.cut_before(shared, PAGE_TOKENS)).filter(|&shared| shared > least)
    }

    /// Whether it has ever had a slot.
    pub fn has_started(&self) -> bool {
        self.admitted_at.is_some()
    }

    /// Whether it has finished, failed or lost its listener.
    pub fn is_over(&self) -> bool {
        self.listener.as_ref().is_none_or(|(events, _)| events.is_disconnected())
    }

    pub fn is_constrained(&self) -> bool {
        self.guide.is_some() && !self.is_over()
    }

    /// The masks for its next token, and for those after `drafts`, as far as it has any.
    pub fn masks(&mut self, drafts: &[TokenId], has_company: bool) -> Masks {
        let Sequence { reply, end_tokens, .. } = &self.sequence;
        let ahead = drafts.split(|draft| end_tokens.contains(draft)).next().unwrap_or_default();
        self.guide.as_mut().map(|guide| guide.masks(reply, ahead, has_company)).unwrap_or_default()
    }

    /// Notes that it has a slot, and finds the positions before `cached_tokens` computed.
    pub fn admitted(&mut self, cached_tokens: usize) {
        if !self.has_started() {
            self.admitted_at = Some(Instant::now());
            self.cached_tokens = cached_tokens;
            self.count(|totals| {
                totals.prefix_queries += self.sequence.prompt.len() as u64;
                totals.prefix_hits += cached_tokens as u64;
            });
            self.send(Event::Started { cached_tokens });
        }
    }

    pub fn preempted(&mut self) {
        self.preemptions += 1;
        self.count(|totals| totals.preemptions += 1);
    }

    pub fn scored(&mut self, tokens: Vec<Token>) {
        self.unscored.start += tokens.len();
        self.send(Event::PromptLogprobs(tokens));
    }

    /// Notes that the model has read the given tokens before `position`.
    pub fn reached(&mut self, position: usize) {
        let total = self.sequence.prompt.len();
        let done = position.min(total);
        if done <= self.prefilled {
            return;
        }
        self.prefilled = done;
        self.send(Event::Prefill { done, total });
        if done == total {
            self.prefilled_at = Some(Instant::now());
            self.count(|totals| totals.prompt_tokens += total as u64);
            if self.sequence.budget == 0 {
                self.finish(self.limit);
            }
        }
    }

    /// Notes what became of a row's drafts.
    pub fn checked(&mut self, drafts: usize, accepted: usize) {
        self.acceptance.iter_mut().for_each(|acceptance| acceptance.checked(drafts, accepted));
        self.count(|totals| {
            totals.drafted_rows += 1;
            totals.draft_tokens += drafts as u64;
            totals.accepted_tokens += accepted as u64;
        });
        let mut own = self.drafts.lock().unwrap_or_else(PoisonError::into_inner);
        own.checked += drafts;
        own.accepted += accepted;
    }

    /// Adds a token to the reply, and ends it by the rule that sets the slot's done flag.
    pub fn sampled(&mut self, token: Token) {
        let index = self.sequence.reply.len();
        if let Some(error) = self.guide.as_ref().and_then(|guide| guide.failure_at(index)) {
            self.fail(error.into());
        }
        self.acceptance.iter_mut().for_each(|acceptance| acceptance.observe(token.id));
        let is_end = self.sequence.end_tokens.contains(&token.id);
        self.sequence.reply.push(token.id);
        self.sequence.budget = self.sequence.budget.saturating_sub(1);
        self.count(|totals| totals.generated_tokens += 1);
        self.send(Event::Token(token));
        if is_end {
            self.finish(FinishReason::EndToken);
        } else if self.sequence.budget == 0 {
            self.finish(self.limit);
        }
    }

    pub fn fail(&mut self, error: EngineError) {
        self.end(Err(error));
    }

    fn finish(&mut self, reason: FinishReason) {
        let now = Instant::now();
        let (admitted, prefilled) =
            (self.admitted_at.unwrap_or(now), self.prefilled_at.unwrap_or(now));
        self.end(Ok(Event::Finished(Finish {
            reason,
            prompt_tokens: self.sequence.prompt.len(),
            cached_tokens: self.cached_tokens,
            generated_tokens: self.sequence.reply.len(),
            preemptions: self.preemptions,
            queue_time: admitted - self.submitted_at,
            prefill_time: prefilled - admitted,
            decode_time: now - prefilled,
        })));
    }

    fn end(&mut self, last: Item) {
        if let Some((events, ticket)) = self.listener.take() {
            // Its place is free by the time that its caller can ask for another.
            drop(ticket);
            let _ = events.send(last);
        }
    }

    fn send(&self, event: Event) {
        // A listener that has gone shows in `is_over`.
        let _ = self.listener.as_ref().map(|(events, _)| events.send(Ok(event)));
    }

    /// What happens after its last event is left out of the totals.
    fn count(&self, add: impl FnOnce(&mut Statistics)) {
        if let Some((_, ticket)) = &self.listener {
            ticket.status.note(add);
        }
    }
}
