//! Each op against its definition, in programs whose logits are that op's output.

mod compare;

use volano_program::{
    Activation, Attention, Device, Embed, Encoding, Linear, Matrix, Norm, Op, Program,
    ProgramBuilder, Project, Rotary, Select, Value, Weights,
};

use crate::{
    Decoder,
    report::Report,
    seeded::{BF16, F16, F32, INT5, INT8, Seeded, TWO_LEVEL4, TWO_LEVEL6, rotary},
};
use compare::Case;

/// The sizes of input that a norm must cope with: plain, beyond f16, near its epsilon, and below.
const EXTREMES: &[f32] = &[1.0, 1e5, 1e-3, 1e-5];

/// Embedding and projection in every encoding, and heads that are tied to their table.
pub fn encodings(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(1);
    let mut cases = Vec::new();
    for encoding in Encoding::ALL {
        let table = Matrix::random(21, 512, encoding, 1.0, 1);
        let weights = Weights::Stacked(vec![seeded.linear(144, 512, encoding, false)]);
        cases.push(Chain::new(table).project(None, weights).select().case());
    }
    for encoding in [BF16, INT8, TWO_LEVEL6] {
        let table = seeded.matrix(331, 256, encoding, 1.0);
        let head = Weights::Stacked(vec![table.clone().into()]);
        let chain = Chain::new(table).select().project(Some(seeded.norm(256)), head);
        cases.push(Case { magnitudes: EXTREMES, ..chain.case() });
    }
    check(device, tolerance, cases);
}

/// Projections whose rows and columns do not fill whole tiles, and a very wide one.
pub fn awkward_shapes(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(2);
    let shapes = [(37, 96, INT5), (203, 576, INT8), (45, 67, BF16), (41, 14_336, TWO_LEVEL4)];
    let cases = shapes.map(|(rows, columns, encoding)| {
        let weights = Weights::Stacked(vec![seeded.linear(rows, columns, encoding, true)]);
        let norm = (columns < 1000).then(|| seeded.norm(columns));
        Chain::new(Matrix::random(5, columns, encoding, 1.0, 2)).project(norm, weights).select()
    });
    check(device, tolerance, cases.map(Chain::case));
}

/// Norms, biases, stacked parts, gates and residual adds.
pub fn fused_projections(device: &dyn Device, tolerance: f32) {
    const WIDTH: usize = 256;
    let seeded = &mut Seeded::new(3);
    let stacked =
        [(128, TWO_LEVEL4, true), (40, INT8, false), (27, TWO_LEVEL6, true), (16, F16, false)]
            .map(|(rows, encoding, bias)| seeded.linear(rows, WIDTH, encoding, bias));
    let mut gated = |rows, encodings: [Encoding; 2], bias| {
        let [gate, up] = encodings.map(|encoding| seeded.linear(rows, WIDTH, encoding, bias));
        Weights::Gated { gate, up, activation: Activation::Silu }
    };
    let fused = [
        Weights::Stacked(stacked.into()),
        gated(320, [TWO_LEVEL4, TWO_LEVEL4], false),
        gated(203, [INT5, TWO_LEVEL6], true),
    ];
    let mut cases = Vec::new();
    for weights in fused {
        let chain = Chain::plain(WIDTH).project(Some(seeded.norm(WIDTH)), weights).select();
        cases.push(Case { magnitudes: EXTREMES, ..chain.case() });
    }
    for encoding in [BF16, TWO_LEVEL6] {
        let up = Weights::Stacked(vec![seeded.linear(512, WIDTH, encoding, false)]);
        // The gain lifts the product clear of f32's rounding of the largest residual, but not f16's.
        let matrix = seeded.matrix(WIDTH, 512, encoding, 100.0);
        let down = Linear { matrix, bias: Some(seeded.floats(WIDTH, 20.0)) };
        let chain =
            Chain::plain(WIDTH).project(Some(seeded.norm(WIDTH)), up).add_to_embedding(down);
        cases.push(Case { magnitudes: EXTREMES, residual: true, ..chain.select().case() });
    }
    check(device, tolerance, cases);
}

/// Attention in many shapes, over scattered pages, with contexts long enough to be split.
pub fn attention(device: &dyn Device, tolerance: f32) {
    let seeded = &mut Seeded::new(4);
    let plain = |heads, kv_heads, head_width| {
        Attention::new(Value(0), Value(1), heads, kv_heads, head_width, rotary(head_width))
    };
    let mut normed = |op: Attention| Attention {
        query_norm: Some(seeded.norm(op.head_width)),
        key_norm: Some(seeded.norm(op.head_width)),
        ..op
    };
    let partial = Rotary { magnitude: 1.2, ..rotary(32) };
    let ops = [
        (plain(9, 3, 64), 0),
        (normed(plain(8, 2, 128)), 0),
        (Attention { window: Some(37), ..plain(7, 1, 128) }, 0),
        (Attention { window: Some(150), scale: 0.2, ..plain(16, 1, 64) }, 0),
        (Attention { rotary: rotary(64), ..normed(plain(2, 2, 256)) }, 0),
        (Attention { rotary: partial, ..plain(4, 1, 80) }, 0),
        (plain(2, 1, 64), 2500),
        (Attention { window: Some(700), ..plain(3, 1, 128) }, 1000),
    ];
    let cases = ops.map(|(op, depth)| {
        let mut chain = Chain::plain((op.heads + 2 * op.kv_heads) * op.head_width);
        let input = chain.advance(op.heads * op.head_width);
        chain.builder.push(Op::Attention(Attention { input, output: chain.last, ..op }));
        Case { depth, ..chain.select().case() }
    });
    check(device, tolerance, cases);
}

/// Ops that pass values to each other, layer after layer.
pub fn whole_model(device: &dyn Device, tolerance: f32) {
    let cases = Decoder::pair().map(|decoder| Case::new(decoder.program()));
    // Independent errors add in quadrature.
    let ops = cases[0].program.ops().len() as f32;
    check(device, tolerance * ops.sqrt(), cases);
}

fn check(device: &dyn Device, tolerance: f32, cases: impl IntoIterator<Item = Case>) {
    Report::run(device.name(), |report| {
        for case in cases {
            report.case(&case, |report| case.compare(device, tolerance, report));
        }
        Ok(())
    });
}

/// Builds a program in which each op reads the output of the one before.
pub(crate) struct Chain {
    builder: ProgramBuilder,
    embedding: (Value, usize),
    last: Value,
    width: usize,
}

impl Chain {
    fn new(table: Matrix) -> Self {
        let mut builder = ProgramBuilder::default();
        let width = table.columns;
        let last = builder.value(width);
        builder.push(Op::Embed(Embed { table, scale: 1.0, output: last }));
        Self { builder, embedding: (last, width), last, width }
    }

    /// Starts from a small table of floats.
    pub(crate) fn plain(width: usize) -> Self {
        Self::new(Matrix::random(7, width, F32, 1.0, 0))
    }

    /// Moves on to a new value, and returns the old one.
    fn advance(&mut self, width: usize) -> Value {
        self.width = width;
        std::mem::replace(&mut self.last, self.builder.value(width))
    }

    fn project(mut self, norm: Option<Norm>, weights: Weights) -> Self {
        let (input, output) = (self.advance(weights.width()), self.last);
        self.builder.push(Op::Project(Project { norm, ..Project::new(input, weights, output) }));
        self
    }

    fn add_to_embedding(mut self, linear: Linear) -> Self {
        let (input, weights) = (self.last, Weights::Stacked(vec![linear]));
        (self.last, self.width) = self.embedding;
        let op = Project { accumulate: true, ..Project::new(input, weights, self.last) };
        self.builder.push(Op::Project(op));
        self
    }

    pub(crate) fn select(mut self) -> Self {
        let input = self.advance(self.width);
        self.builder.push(Op::Select(Select { input, output: self.last }));
        self
    }

    pub(crate) fn program(self) -> Program {
        self.builder.finish().expect("a chain's shapes fit")
    }

    fn case(self) -> Case {
        Case::new(self.program())
    }
}
