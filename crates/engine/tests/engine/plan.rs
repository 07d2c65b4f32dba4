//! The memory plan, on a device that only has prices.

use volano_engine::{Limits, Plan, PlanError};
use volano_program::{
    Backend, BackendError, Capacity, Device, Footprint, LoadProgress, Program, StepError,
};
use volano_suite::Decoder;

const MIB: u64 = 1 << 20;
const LONGEST: usize = 131_072;
const PREFERRED: Capacity = Capacity {
    slots: 64,
    pages: 4096,
    context: 32_768,
    prompt_tokens: 1024,
    outputs: 256,
    queued_steps: 2,
};

/// Has this many MiB free. Weights take 1000, and a page, a prompt token and an output 1 each.
struct Priced(u64);

impl Device for Priced {
    fn name(&self) -> String {
        "priced".to_owned()
    }

    fn free_memory(&self) -> Result<u64, BackendError> {
        Ok(self.0 * MIB)
    }

    fn preferred_capacity(&self) -> Capacity {
        PREFERRED
    }

    fn footprint(&self, _: &Program, capacity: &Capacity) -> Result<Footprint, BackendError> {
        let scratch = (capacity.prompt_tokens + capacity.outputs) as u64 * MIB;
        Ok(Footprint { weights: 1000 * MIB, scratch, page: MIB, launches: 1 })
    }

    fn load(
        &self,
        _: &Program,
        _: &Capacity,
        _: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>, BackendError> {
        Err(StepError("a plan loads nothing").into())
    }
}

fn plan(free: u64, limits: Limits) -> Result<Plan, PlanError> {
    Plan::new(&Priced(free), &Decoder::default().program(), LONGEST, &limits)
}

fn memory(mib: u64) -> Limits {
    Limits { memory: Some(mib * MIB), ..Limits::default() }
}

#[test]
fn with_memory_to_spare_it_takes_what_the_device_prefers() {
    assert_eq!(plan(80_000, Limits::default()).unwrap().capacity, PREFERRED);
}

#[test]
fn every_plan_keeps_to_its_budget_and_holds_its_context() {
    for free in (1330..8000).step_by(37) {
        let plan = plan(free, Limits::default()).unwrap();
        assert!(plan.total_bytes() <= plan.budget && plan.budget <= (free - 256) * MIB);
        assert!(plan.capacity.context <= plan.cache_tokens());
        assert!((1..=plan.capacity.outputs).contains(&plan.capacity.slots));
    }
}

#[test]
fn batches_shrink_before_the_context_gets_short() {
    let sizes = |mib| {
        let Capacity { slots, context, .. } = plan(80_000, memory(mib)).unwrap().capacity;
        (slots, context)
    };
    assert_eq!(sizes(2400), (64, 120 * 64));
    assert_eq!(sizes(2300), (32, 32_768));
    assert_eq!(sizes(1100), (1, 2048));
}

#[test]
fn explicit_settings_are_kept() {
    let capacity = |limits| plan(80_000, limits).unwrap().capacity;
    let long = capacity(Limits { context: Some(LONGEST), ..memory(3500) });
    assert!(long.context == LONGEST && long.pages >= LONGEST / 64 && long.slots < 64);
    let small = capacity(Limits { cache_tokens: Some(1000), ..Limits::default() });
    assert_eq!((small.pages, small.context), (16, 1000));
    let lone = capacity(Limits { sequences: Some(1), ..Limits::default() });
    assert_eq!((lone.slots, lone.pages * 64), (1, lone.context));
    let wide = capacity(Limits { sequences: Some(300), ..memory(1500) });
    assert_eq!((wide.slots, wide.outputs), (300, 300));
}

#[test]
fn what_cannot_be_honoured_is_an_error_with_the_numbers() {
    let unset = Limits::default();
    for (limits, message) in [
        (memory(900), "needs 1000.0 MiB for weights and at least 66.0 MiB to run"),
        (memory(4096), "4.0 GiB of memory was asked for, but priced has 2.0 GiB free"),
        (Limits { context: Some(0), ..unset }, "the context must be at least 1"),
        (Limits { context: Some(200_000), ..unset }, "the model's longest is 131072"),
        (Limits { context: Some(LONGEST), ..unset }, "a cache of 131072 tokens does not fit"),
        (Limits { cache_tokens: Some(usize::MAX), ..unset }, "has room for 46528"),
        (Limits { context: Some(99), cache_tokens: Some(64), ..unset }, "cannot hold a context"),
    ] {
        let error = plan(2048, limits).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
