//! A quantized checkpoint, against transformers on the weights that its library decodes.

use std::fs;

use safetensors::SafeTensors;
use volano_cpu::Cpu;
use volano_program::reference::Reference;
use volano_program::{
    Capacity, Device, Given, Input, Kind, Op, Output, PageId, Row, Sequence, SlotId, Step,
};

use crate::fixture::{fixture, open};

/// The mean error of the logits for the ids 0 to 31, read in turn. Their deviation is about one.
fn error(device: &dyn Device) -> f32 {
    let program = open("quantized/qwen2-gptq").program;
    assert_eq!(program.ops().iter().filter(|op| matches!(op, Op::Permute(_))).count(), 8);
    let sizes = device.preferred_capacity();
    let capacity =
        Capacity { slots: 1, pages: 1, context: 64, prompt_tokens: 64, outputs: 64, ..sizes };
    let mut backend = device
        .load(&program, &Capacity { window_pages: 0, snapshots: 0, ..capacity }, &|_| {})
        .unwrap();
    backend.admit(SlotId(0), &Sequence { budget: 1, ..Sequence::default() }).unwrap();
    let (tokens, output) = ((0..32).collect(), Output::Score(vec![0; 32]));
    let given = Given { kind: Kind::Prompt, position: 0, tokens, embeddings: Vec::new(), output };
    let (pages, input) = (vec![PageId(0)], Input::Given(given));
    let row = Row {
        slot: SlotId(0),
        pages,
        window_pages: Vec::new(),
        input,
        coordinates: Default::default(),
    };
    backend.forward(&Step { rows: vec![row] }).unwrap();
    let logits = backend.logits().unwrap();

    let bytes = fs::read(fixture("quantized/qwen2-gptq/expected.safetensors")).unwrap();
    let expected = SafeTensors::deserialize(&bytes).unwrap().tensor("logits").unwrap().data();
    let expected = expected.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    assert_eq!(logits.len(), expected.len());
    logits.iter().zip(expected).map(|(a, b)| (a - b).abs()).sum::<f32>() / logits.len() as f32
}

#[test]
fn gptq_with_activation_order_matches_its_decoded_weights() {
    let [reference, cpu] = [error(&Reference), error(&Cpu::new(None))];
    println!("reference {reference}, cpu {cpu}");
    assert!(reference < 1e-4 && cpu < 0.1);
}
