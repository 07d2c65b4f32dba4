//! The memory plan: one budget, shared out before anything is allocated.

use bytesize::ByteSize;
use volano_program::{BackendError, Capacity, Device, Footprint, PAGE_TOKENS, Program};

/// Batches shrink before the default context falls below this.
const USEFUL_CONTEXT: usize = 4096;

/// Settings that a plan must honour. Those left out follow from the model and the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The most tokens in a prompt and its reply together.
    pub context: Option<usize>,
    /// Tokens in the cache that all sequences share, rounded up to whole pages.
    pub cache_tokens: Option<usize>,
    /// Bytes for weights, scratch and cache together.
    pub memory: Option<u64>,
    /// Sequences that can run at a time. Unasked, the cache holds no more than they can fill.
    pub sequences: Option<usize>,
}

/// How a program will use a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// What to load it with.
    pub capacity: Capacity,
    /// What its parts cost.
    pub footprint: Footprint,
    /// The bytes that it had to fit in.
    pub budget: u64,
}

/// No plan honours the limits.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum PlanError {
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    #[error("a context of {asked} tokens was asked for, but the model's longest is {longest}")]
    ContextTooLong { asked: usize, longest: usize },
    #[error("a cache of {cache_tokens} tokens cannot hold a context of {context}")]
    CacheTooSmall { cache_tokens: usize, context: usize },
    #[error("{} of memory was asked for, but {device} has {} free", ByteSize(*asked), ByteSize(*free))]
    MemoryNotFree { device: String, asked: u64, free: u64 },
    #[error(
        "the model does not fit on {device}: it needs {} for weights and at least {} to run, and \
         the memory budget is {}; take a smaller model or quantization, or give it more memory",
        ByteSize(*weights), ByteSize(*working), ByteSize(*budget)
    )]
    ModelTooLarge { device: String, weights: u64, working: u64, budget: u64 },
    #[error(
        "a cache of {asked} tokens does not fit on {device}: the memory budget of {} has room for \
         {room} beside the model; ask for a shorter context or a smaller cache",
        ByteSize(*budget)
    )]
    CacheTooLarge { device: String, asked: usize, room: usize, budget: u64 },
    #[error(transparent)]
    Device(#[from] BackendError),
}

impl Plan {
    /// Fits `program`, whose model was made for `longest` tokens at most, onto `device`.
    pub fn new(
        device: &dyn Device,
        program: &Program,
        longest: usize,
        limits: &Limits,
    ) -> Result<Self, PlanError> {
        limits.check(longest)?;
        let budget = budget(device, limits.memory)?;
        let preferred = device.preferred_capacity();
        let asked_tokens = limits.cache_tokens.or(limits.context);

        let mut capacity = limits.roomiest(preferred, longest);
        loop {
            let footprint = device.footprint(program, &capacity)?;
            let for_cache = budget.checked_sub(footprint.weights.saturating_add(footprint.scratch));
            let room = for_cache.map_or(0, |bytes| bytes / footprint.page.max(1));
            let room = room.min(u64::from(u32::MAX) / PAGE_TOKENS as u64) as usize;
            let needed = pages(asked_tokens.unwrap_or(capacity.context.min(USEFUL_CONTEXT)));
            if room >= needed {
                let useful = pages(capacity.context).saturating_mul(capacity.slots);
                capacity.pages = match limits.cache_tokens {
                    Some(_) => needed,
                    None => room.min(useful).min(preferred.pages).max(needed),
                };
                capacity.context = capacity.context.min(capacity.pages * PAGE_TOKENS);
                return Ok(Self { capacity, footprint, budget });
            }
            capacity = limits.smaller(capacity).ok_or_else(|| match asked_tokens {
                Some(asked) if room > 0 => {
                    let room = room * PAGE_TOKENS;
                    PlanError::CacheTooLarge { device: device.name(), asked, room, budget }
                }
                _ => PlanError::ModelTooLarge {
                    device: device.name(),
                    weights: footprint.weights,
                    working: footprint.scratch.saturating_add(footprint.page),
                    budget,
                },
            })?;
        }
    }

    /// Tokens in the cache.
    pub fn cache_tokens(&self) -> usize {
        self.capacity.pages * PAGE_TOKENS
    }

    /// Bytes of the cache.
    pub fn cache_bytes(&self) -> u64 {
        self.footprint.page * self.capacity.pages as u64
    }

    /// Bytes of weights, scratch and cache.
    pub fn total_bytes(&self) -> u64 {
        self.footprint.weights + self.footprint.scratch + self.cache_bytes()
    }
}

impl Limits {
    fn check(&self, longest: usize) -> Result<(), PlanError> {
        match *self {
            Self { context: Some(0), .. } => Err(PlanError::Zero("the context")),
            Self { cache_tokens: Some(0), .. } => Err(PlanError::Zero("the cache's size")),
            Self { sequences: Some(0), .. } => Err(PlanError::Zero("the number of sequences")),
            Self { context: Some(asked), .. } if asked > longest => {
                Err(PlanError::ContextTooLong { asked, longest })
            }
            Self { context: Some(context), cache_tokens: Some(cache_tokens), .. }
                if cache_tokens < context =>
            {
                Err(PlanError::CacheTooSmall { cache_tokens, context })
            }
            _ => Ok(()),
        }
    }

    /// The capacity to take if memory allows, but for its pages.
    fn roomiest(&self, preferred: Capacity, longest: usize) -> Capacity {
        let unasked = longest.min(preferred.context).min(self.cache_tokens.unwrap_or(usize::MAX));
        let slots = self.sequences.unwrap_or(preferred.slots);
        let context = self.context.unwrap_or(unasked);
        Capacity { slots, context, outputs: preferred.outputs.max(slots), ..preferred }
    }

    /// The next capacity to try: half the batch, or at the smallest batch, half the context.
    fn smaller(&self, capacity: Capacity) -> Option<Capacity> {
        let halve = |size: usize, least: usize| (size / 2).max(least).min(size);
        let slots = self.sequences.unwrap_or(halve(capacity.slots, 1));
        let batch = Capacity {
            slots,
            prompt_tokens: halve(capacity.prompt_tokens, PAGE_TOKENS),
            outputs: halve(capacity.outputs, slots),
            ..capacity
        };
        let context = self.context.unwrap_or(halve(capacity.context, PAGE_TOKENS));
        [batch, Capacity { context, ..capacity }].into_iter().find(|next| *next != capacity)
    }
}

/// Unasked, a twentieth of what is free is left to the driver, the tokenizer and other programs.
fn budget(device: &dyn Device, asked: Option<u64>) -> Result<u64, PlanError> {
    let free = device.free_memory()?;
    match asked {
        Some(asked) if asked > free => {
            Err(PlanError::MemoryNotFree { device: device.name(), asked, free })
        }
        Some(asked) => Ok(asked),
        None => Ok(free.saturating_sub((free / 20).max(ByteSize::mib(256).0))),
    }
}

fn pages(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}
