//! What happens where a buffer would be larger than the device allows.

use volano_program::{
    BackendError, Capacity, Device, ExpertBudget, Given, Input, Kind, Output, PageId, Row,
    Sequence, SlotId, Step,
};
use volano_suite::{Decoder, ExpertShape};
use volano_wgpu::{Limits, Wgpu};

/// Less than the table, the head, and each tensor of experts.
const SMALL: Limits = Limits { buffer_bytes: 100 << 10, subgroups: true };

const CAPACITY: Capacity = Capacity {
    slots: 1,
    pages: 1,
    window_pages: 0,
    snapshots: 0,
    context: 64,
    prompt_tokens: 8,
    outputs: 8,
    queued_steps: 1,
    experts: None,
};

/// Those of a prompt, and then of two generated tokens.
fn logits(device: &Wgpu, capacity: Capacity) -> Result<Vec<f32>, BackendError> {
    let experts = Some(ExpertShape::new(16, 2, 64));
    let program = Decoder { vocabulary: 2000, experts, ..Decoder::default() }.program();
    let mut backend = device.load(&program, &capacity, &|_| {})?;
    backend.admit(SlotId(0), &Sequence { budget: 9, ..Sequence::default() })?;
    let prompt = Given {
        kind: Kind::Prompt,
        position: 0,
        tokens: vec![3, 1999, 700, 1200, 401],
        embeddings: Vec::new(),
        output: Output::Sample,
    };
    let mut all = Vec::new();
    for input in [Input::Given(prompt), Input::Fed { drafts: vec![1500] }] {
        let (slot, pages, window_pages) = (SlotId(0), vec![PageId(0)], Vec::new());
        let row = Row { slot, pages, window_pages, input, coordinates: Default::default() };
        backend.forward(&Step { rows: vec![row] })?;
        all.extend(backend.logits()?);
        backend.sample(&[])?;
        assert!(backend.receive()?[0].is_ok());
    }
    Ok(all)
}

#[test]
#[ignore = "needs Metal or Vulkan"]
fn wgpu_splits_weights_and_refuses_a_cache_that_is_too_large() {
    let (small, whole) = (Wgpu::open_within(SMALL).unwrap(), logits(&crate::AS_APPLE, CAPACITY));
    let (whole, streamed) = (whole.unwrap(), Some(ExpertBudget { device: 0, host: 0 }));
    let error = logits(&small, Capacity { pages: 100, ..CAPACITY }).unwrap_err().to_string();
    assert!(error.contains("a layer's cache would take"), "{error}");
    for experts in [None, streamed] {
        assert!(logits(&small, Capacity { experts, ..CAPACITY }).unwrap() == whole, "{experts:?}");
    }
}
