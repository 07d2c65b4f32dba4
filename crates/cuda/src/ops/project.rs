//! Lowers [`Project`].

use volano_program::{Activation, Kind, Linear, Project, Weights};

use super::geometry::{Geometry, MAX_WARPS, knob, piece_spans};
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::plan::{Lowered, Lowering, Pass, TOKEN_BLOCKS, token_block};
use crate::resources::{Address, KernelId, Workspace};
use crate::tiles::{TILE_ROWS, Tiles};
use crate::values::Stored;

pub(super) struct Projection {
    input: Input,
    product: Product,
    /// Applies the activation, where gate and up differ in encoding and so cannot share tiles.
    separate_gate: Option<(KernelId, Stored)>,
    output: Stored,
    accumulate: bool,
}

struct Input {
    /// The kernels' `FloatInput`.
    floats: [Argument; 4],
    operand: Address,
    /// Fills the operand, unless the value already is one.
    normalize: Option<(KernelId, usize)>,
}

struct Product {
    geometry: Geometry,
    /// The kernels' `Segment`s.
    segments: Vec<Argument>,
    narrow: KernelId,
    /// One for each of the first [`TOKEN_BLOCKS`].
    wide: Vec<KernelId>,
    partials: Address,
    arrivals: Address,
}

impl Projection {
    pub fn new(op: &Project, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        let (mut fused_gate, mut separate_gate) = (None, None);
        match &op.weights {
            Weights::Gated { gate, up, activation }
                if gate.matrix.encoding == up.matrix.encoding =>
            {
                fused_gate = Some(*activation)
            }
            Weights::Gated { activation, .. } => {
                let width = 2 * op.weights.width();
                let address = lowering.resources.workspace(
                    Workspace::Intermediate,
                    Stored::bytes(width, false, lowering.tokens),
                );
                let kernel = lowering
                    .resources
                    .kernel(Kernel::new("gate").defining("GATE", gate_type(Some(*activation))));
                separate_gate = Some((kernel, Stored { address, width, is_operand: false }));
            }
            Weights::Stacked(_) => {}
        }
        let input = Input::new(op, lowering);
        let product =
            Product::new(&op.weights.parts(), fused_gate, input.normalize.is_some(), lowering)?;
        Ok(Self {
            input,
            product,
            separate_gate,
            output: lowering.value(op.output),
            accumulate: op.accumulate,
        })
    }
}

impl Input {
    fn new(op: &Project, lowering: &mut Lowering<'_>) -> Self {
        let value = lowering.value(op.input);
        let resources = &mut *lowering.resources;
        let weight = op.norm.as_ref().map(|norm| resources.floats(&norm.weight));
        let floats = arguments![
            value.address,
            weight,
            op.norm.as_ref().map_or(0.0, |norm| norm.epsilon),
            value.width
        ];
        if value.is_operand {
            return Self { floats, operand: value.address, normalize: None };
        }
        let warps = value.stride().div_ceil(256).min(16);
        let kernel = Kernel::new("normalize").with("COLUMNS", value.stride()).with("WARPS", warps);
        let operand = resources
            .workspace(Workspace::Operand, Stored::bytes(value.width, true, lowering.tokens));
        Self { floats, operand, normalize: Some((resources.kernel(kernel), warps)) }
    }
}

impl Product {
    fn new(
        parts: &[&Linear],
        gate: Option<Activation>,
        reads_floats: bool,
        lowering: &mut Lowering<'_>,
    ) -> Result<Self, String> {
        let resources = &mut *lowering.resources;
        let (mut all_tiles, mut segments, mut first_output) = (Vec::new(), Vec::new(), 0);
        for parts in parts.chunk_by(|a, b| a.matrix.encoding == b.matrix.encoding) {
            let matrices = parts.iter().map(|part| part.matrix.clone()).collect();
            let tiles = if gate.is_some() {
                Tiles::interleaved(matrices)
            } else {
                Tiles::stacked(matrices)
            }?;
            let weights = resources.tiles(&tiles);
            let biases: Vec<_> = parts.iter().map(|part| part.bias.as_deref()).collect();
            let biases = biases
                .iter()
                .any(Option::is_some)
                .then(|| resources.floats(&tiles.arrange(&biases)));
            segments.extend(arguments![
                weights,
                weights.plus(tiles.factors_offset()),
                biases,
                first_output,
                tiles.outputs()
            ]);
            first_output += tiles.outputs();
            all_tiles.push(tiles);
        }

        let geometry = Geometry::new(&all_tiles, lowering.chip);
        let codecs: Vec<String> = all_tiles.iter().map(|tiles| tiles.codec.to_string()).collect();
        let shaped = |name| {
            Kernel::new(name)
                .defining("CODECS", codecs.join(", "))
                .defining("GATE", gate_type(gate))
        };
        let narrow = shaped("project_narrow")
            .with("ALL_SPANS", geometry.spans)
            .with("TILES", geometry.narrow_tiles)
            .with("SLICES", geometry.slices)
            .with("GRAIN", geometry.grain)
            .with("FLOAT_INPUT", reads_floats.into());
        let wide = TOKEN_BLOCKS
            .into_iter()
            .filter(|&block| block <= token_block(lowering.tokens))
            .map(|block| {
                let kernel =
                    shaped("project_wide").with("TOKENS", block).with("MAX_WARPS", MAX_WARPS);
                resources.kernel(kernel.with("PIECE_SPANS", piece_spans(block)))
            });
        let wide = wide.collect();

        let block = token_block(lowering.generated_tokens);
        let jobs = if geometry.slices > 1 {
            geometry.most_jobs() * lowering.generated_tokens.div_ceil(block)
        } else {
            0
        };
        Ok(Self {
            segments,
            narrow: resources.kernel(narrow),
            wide,
            partials: resources.workspace(
                Workspace::Partials,
                jobs * geometry.slices * TILE_ROWS * block * size_of::<f32>(),
            ),
            arrivals: resources.workspace(Workspace::Arrivals, jobs * size_of::<u32>()),
            geometry,
        })
    }

    fn launch(&self, input: &Input, sink: [Argument; 5], pass: &Pass, launches: &mut Vec<Launch>) {
        let (geometry, block) = (&self.geometry, pass.token_block());
        let narrow = geometry.narrow(pass.tokens).filter(|_| pass.kind == Kind::Generated);
        // Every block of the narrow kernel can convert a token or two itself, which saves a launch.
        let converts =
            narrow.is_some() && input.normalize.is_some() && pass.tokens <= knob("CONVERTS", 2);
        if let Some((kernel, warps)) = input.normalize.filter(|_| !converts) {
            let normalize = Launch::new(kernel, [pass.tokens, 1, 1], warps);
            launches.push(normalize.with(input.floats).with(arguments![input.operand, block]));
        }

        let slices = if pass.kind == Kind::Generated { geometry.slices } else { 1 };
        let spread = narrow.unwrap_or_else(|| geometry.wide(pass.tokens, block, slices));
        let kernel = if narrow.is_some() {
            self.narrow
        } else {
            self.wide[TOKEN_BLOCKS.partition_point(|&size| size < block)]
        };
        let launch = Launch::new(kernel, spread.blocks, spread.warps).shared(spread.shared_bytes);
        let launch = launch.with(self.segments.iter().copied()).with(sink);
        launches.push(match narrow {
            Some(_) => launch
                .with(input.floats)
                .with(arguments![(!converts).then_some(input.operand), spread.weight_stages]),
            None => launch
                .with(arguments![
                    input.operand,
                    self.partials,
                    self.arrivals,
                    geometry.spans,
                    geometry.grain
                ])
                .with(arguments![spread.weight_stages, spread.input_stages]),
        });
    }
}

fn gate_type(activation: Option<Activation>) -> &'static str {
    match activation {
        None => "Ungated",
        Some(Activation::Silu) => "Silu",
    }
}

impl Lowered for Projection {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let sink = self.output.sink(pass, self.accumulate);
        let Some((kernel, both)) = self.separate_gate else {
            return self.product.launch(&self.input, sink, pass, launches);
        };
        self.product.launch(&self.input, both.sink(pass, false), pass, launches);
        let gate = Launch::new(kernel, [pass.tokens, 1, 1], 32).with(sink);
        launches.push(gate.with(arguments![both.address, both.stride(), self.output.width]));
    }
}
