//! `volano inspect`: what a model is and how it would run.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io::{self, Write},
};

use bytesize::ByteSize;
use volano::{FileFormat, Opened, Plan};
use volano_program::{Capacity, Norm, Op};

use crate::{Failure, loading::Loading};

#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    loading: Loading,
}

impl Inspect {
    pub fn execute(self) -> Result<(), Failure> {
        let model = self.loading.builder().open()?;
        let out = &mut io::stdout().lock();
        write_model(out, &model)?;
        write_ops(out, model.program().ops())?;
        // Last, so that a model that does not fit is still described.
        Ok(write_plan(out, &model.device(), &model.plan()?)?)
    }
}

fn write_model(out: &mut impl Write, model: &Opened) -> io::Result<()> {
    let (checkpoint, ops) = (model.checkpoint(), model.program().ops());
    let mut seen = HashSet::new();
    let mut formats = BTreeMap::<String, usize>::new();
    for matrix in ops.iter().flat_map(Op::matrices).filter(|m| seen.insert(m.identity())) {
        *formats.entry(matrix.encoding.to_string()).or_default() += matrix.rows * matrix.columns;
    }
    let in_matrices: usize = formats.values().sum();
    let parameters = in_matrices + ops.iter().map(in_vectors).sum::<usize>();
    let mut formats = Vec::from_iter(formats);
    formats.sort_by_key(|&(_, count)| Reverse(count));
    let share = |(name, count)| format!("{name} {:.1}%", 100.0 * count as f64 / in_matrices as f64);
    let formats = formats.into_iter().map(share).collect::<Vec<_>>().join(", ");
    let container = match checkpoint.format() {
        FileFormat::Safetensors => "safetensors",
        FileFormat::Gguf => "GGUF",
    };

    writeln!(out, "Model")?;
    writeln!(out, "  files       {} ({container})", checkpoint.path().display())?;
    writeln!(out, "  family      {}", model.family())?;
    writeln!(out, "  parameters  {}", indicatif::HumanCount(parameters as u64))?;
    writeln!(out, "  formats     {formats}")?;
    writeln!(out, "  vocabulary  {} tokens", model.program().vocabulary())?;
    writeln!(out, "  context     {} tokens at most", model.longest_context())
}

/// The parameters in an op's norms and biases.
fn in_vectors(op: &Op) -> usize {
    let norm = |norm: &Option<Norm>| norm.as_ref().map_or(0, |norm| norm.weight.len());
    match op {
        Op::Project(op) => {
            let biases = op.weights.parts().into_iter().filter_map(|part| part.bias.as_ref());
            norm(&op.norm) + biases.map(Vec::len).sum::<usize>()
        }
        Op::Attention(op) => norm(&op.query_norm) + norm(&op.key_norm),
        Op::Embed(_) | Op::Select(_) => 0,
    }
}

/// Lists the ops, and layers that are alike only once.
fn write_ops(out: &mut impl Write, ops: &[Op]) -> io::Result<()> {
    let select = ops.iter().position(|op| matches!(op, Op::Select(_))).unwrap_or(ops.len());
    let (embed, body, head) = (&ops[0], &ops[1..select], &ops[select..]);
    let mut kinds: Vec<(String, Vec<usize>)> = Vec::new();
    for (index, layer) in body.chunks(layer_length(body)).enumerate() {
        let lines: String = layer.iter().map(|op| format!("    {op}\n")).collect();
        match kinds.iter_mut().find(|kind| kind.0 == lines) {
            Some((_, layers)) => layers.push(index),
            None => kinds.push((lines, vec![index])),
        }
    }
    writeln!(out, "\nOps\n  {embed}")?;
    for (lines, layers) in kinds {
        let plural = if layers.len() == 1 { "" } else { "s" };
        write!(out, "  layer{plural} {}\n{lines}", ranges(&layers))?;
    }
    head.iter().try_for_each(|op| writeln!(out, "  {op}"))
}

/// Layers share their values, so a layer is the shortest run of ops after which the writes repeat.
fn layer_length(ops: &[Op]) -> usize {
    let repeats = |&length: &usize| {
        let mut pairs = ops.iter().zip(&ops[length..]);
        ops.len().is_multiple_of(length) && pairs.all(|(a, b)| a.output() == b.output())
    };
    (1..=ops.len()).find(repeats).unwrap_or(1)
}

/// Writes ascending numbers as in `0-3, 6, 9`.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

fn write_plan(out: &mut impl Write, device: &str, plan: &Plan) -> io::Result<()> {
    let Capacity { slots, context, prompt_tokens, .. } = plan.capacity;
    let (total, budget) = (ByteSize(plan.total_bytes()), ByteSize(plan.budget));
    writeln!(out, "\nPlan for {device}")?;
    writeln!(out, "  weights     {}", ByteSize(plan.footprint.weights))?;
    writeln!(out, "  scratch     {}", ByteSize(plan.footprint.scratch))?;
    let (cache, tokens) = (ByteSize(plan.cache_bytes()), plan.cache_tokens());
    writeln!(out, "  cache       {cache}, for {tokens} tokens")?;
    writeln!(out, "  total       {total} of a budget of {budget}")?;
    writeln!(out, "  context     {context} tokens")?;
    writeln!(out, "  a step      up to {slots} sequences and {prompt_tokens} prompt tokens")?;
    writeln!(out, "  launches    {} a token", plan.footprint.launches)
}
