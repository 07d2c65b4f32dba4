//! Weights in place, and the kernel that multiplies them by any number of tokens.

use std::fmt;

use volano_program::{Activation, Curve, Kind, Linear};

use super::geometry::{Geometry, MAX_WARPS, Paired, piece_spans};
use super::{Lowered, Lowering, elementwise};
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::pass::{Pass, TOKEN_BLOCKS, token_block};
use crate::resources::{Address, KernelId, Workspace};
use crate::streamed::SHIFT_BYTES;
use crate::tiles::{TILE_ROWS, Tiles};
use crate::values::{Form, Sink, Stored};

/// What becomes of a product.
#[derive(Clone, Copy, Debug)]
pub(super) enum Finish {
    Plain,
    Curved(Curve),
    /// The two parts are a gate and its partner.
    Gated(Activation),
}

/// Its C++ value.
impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let float = |number: f32| format!("__uint_as_float({}u)", number.to_bits());
        match *self {
            Self::Plain => f.write_str("Plain{}"),
            Self::Curved(Curve::Cap(cap)) => write!(f, "Capped{{{}}}", float(cap)),
            Self::Curved(Curve::Silu(factor)) => write!(f, "Alone<Silu>{{{}}}", float(factor)),
            Self::Curved(Curve::Gelu) => f.write_str("Alone<Gelu>{}"),
            Self::Curved(Curve::ExactGelu) => f.write_str("ExactGelu{}"),
            Self::Gated(Activation::Silu) => f.write_str("Silu{}"),
            Self::Gated(Activation::Gelu) => f.write_str("Gelu{}"),
            Self::Gated(Activation::ClampedSilu { limit, slope }) => {
                write!(f, "ClampedSilu{{{}, {}}}", float(limit), float(slope))
            }
        }
    }
}

/// Weights on the device, in runs of one encoding.
#[derive(Clone)]
pub(super) struct Segments {
    pub tiles: Vec<Tiles>,
    pub finish: Finish,
    /// Whether the experts of any of them are in slots.
    is_streamed: bool,
    /// The kernels' `Segment`s.
    pub arguments: Vec<Argument>,
}

impl Segments {
    /// The kernel `name`, made to read these and to write to `sink`.
    pub fn kernel(&self, name: &'static str, sink: Sink) -> Kernel {
        let codecs: Vec<String> = self.tiles.iter().map(|tiles| tiles.codec.to_string()).collect();
        let kernel =
            sink.kernel(name).with("SLOT_SHIFT_BYTES", SHIFT_BYTES * usize::from(self.is_streamed));
        kernel.defining("CODECS", codecs.join(", ")).defining("FINISH", self.finish)
    }

    /// These and then `others`, for a kernel that picks between them itself.
    pub fn followed_by(mut self, others: Option<&Self>) -> Self {
        self.tiles.extend(others.into_iter().flat_map(|others| others.tiles.clone()));
        self.arguments.extend(others.into_iter().flat_map(|others| &others.arguments));
        self
    }
}

/// What to multiply by, and where the result goes.
pub(super) struct Recipe<'a> {
    pub parts: &'a [&'a Linear],
    pub finish: Finish,
    pub sink: Sink,
    /// For a product inside a mixture, how many experts the parts hold.
    pub experts: Option<usize>,
    /// Whether those are in slots.
    pub is_streamed: bool,
    /// The most tokens in a launch, and the most in one of its blocks.
    pub tokens: usize,
    pub block: usize,
}

/// When a product needs the kernel before it to have ended.
#[derive(Clone, Copy)]
pub(super) enum WaitsFor {
    /// Before it can tell which weights to fetch.
    Sorting,
    /// Before it reads its input.
    Input,
    /// Likewise, and the next kernel starts only then, so that it need not wait itself.
    InputOnBehalf,
    /// Not at all, so that the two run side by side.
    Nothing,
}

pub(super) struct Product {
    pub segments: Segments,
    pub geometry: Geometry,
    /// Where the kernels write.
    pub sink: Sink,
    /// Applies the activation, where gate and up differ in encoding and so cannot share tiles.
    pub separate_gate: Option<Box<dyn Lowered>>,
    /// One for each of the first [`TOKEN_BLOCKS`].
    kernels: Vec<KernelId>,
    /// Where it may be the faster.
    paired: Option<KernelId>,
    /// The kernels' `Meeting`.
    meeting: [Argument; 2],
}

impl Product {
    pub fn new(mut recipe: Recipe<'_>, lowering: &mut Lowering<'_>) -> Self {
        let separate_gate = match (recipe.finish, recipe.parts) {
            (Finish::Gated(activation), [gate, up])
                if gate.matrix.encoding != up.matrix.encoding =>
            {
                let width = recipe.sink.value.width;
                let both = Stored::temporary(
                    lowering.resources,
                    Workspace::Intermediate,
                    Form::Floats,
                    2 * width,
                    recipe.tokens,
                );
                let gate =
                    elementwise::gate_into(recipe.sink, both, (both, width), activation, lowering);
                (recipe.finish, recipe.sink) = (Finish::Plain, both.sink());
                Some(Box::new(gate) as Box<dyn Lowered>)
            }
            _ => None,
        };
        let segments = place(&recipe, lowering);
        let mut geometry = Geometry::new(&segments.tiles, lowering.chip);
        if recipe.experts.is_some() {
            // A token's experts are work enough for a whole chip.
            geometry.slices = 1;
        }

        let resources = &mut *lowering.resources;
        let kernels =
            TOKEN_BLOCKS.into_iter().filter(|&block| block <= recipe.block).map(|block| {
                let kernel = segments.kernel("project_wide", recipe.sink).with("TOKENS", block);
                resources.kernel(
                    kernel.with("MAX_WARPS", MAX_WARPS).with("PIECE_SPANS", piece_spans(block)),
                )
            });
        let kernels = kernels.collect();
        let largest = [(recipe.tokens, 1), (lowering.generated_tokens, geometry.slices)];
        let paired = largest
            .into_iter()
            .find_map(|(tokens, slices)| Paired::new(&geometry, tokens, slices))
            .filter(|_| recipe.experts.is_none())
            .map(|it| resources.kernel(it.shape(segments.kernel("project_paired", recipe.sink))));
        let block = token_block(lowering.generated_tokens);
        let jobs = if geometry.slices > 1 {
            geometry.most_jobs() * lowering.generated_tokens.div_ceil(block)
        } else {
            0
        };
        let meeting = arguments![
            resources.workspace(
                Workspace::Partials,
                jobs * geometry.slices * TILE_ROWS * block * size_of::<f32>()
            ),
            resources.workspace(Workspace::Arrivals, jobs * size_of::<u32>()),
        ];
        Self { segments, geometry, sink: recipe.sink, separate_gate, kernels, paired, meeting }
    }

    /// `sorted` says which expert each block of tokens is for.
    pub fn launch(
        &self,
        operand: Address,
        sorted: Option<Address>,
        waits: WaitsFor,
        pass: &Pass,
        launches: &mut Vec<Launch>,
    ) {
        let geometry = &self.geometry;
        let slices = if pass.kind == Kind::Generated { geometry.slices } else { 1 };
        launches.push(match self.paired.zip(Paired::new(geometry, pass.tokens, slices)) {
            Some((kernel, paired)) => self
                .with_weights(paired.launch(kernel), pass)
                .with(arguments![operand])
                .with(self.meeting)
                .with(paired.schedule),
            None => {
                let spread = geometry.wide(pass, slices, sorted.is_some());
                let kernel = self.kernels[TOKEN_BLOCKS.partition_point(|&size| size < pass.block)];
                self.with_weights(spread.launch(kernel, 1), pass)
                    .with(arguments![operand, sorted])
                    .with(self.meeting)
                    .with(arguments![waits as usize, spread.groups, slices, geometry.spans])
                    .with(arguments![geometry.grain, spread.weight_stages, spread.input_stages])
            }
        });
        self.separate_gate.iter().for_each(|gate| gate.launch(pass, launches));
    }

    /// Adds the kernels' `Projection`.
    pub fn with_weights(&self, launch: Launch, pass: &Pass) -> Launch {
        launch.with(self.segments.arguments.iter().copied()).with(self.sink.arguments(pass))
    }
}

fn place(recipe: &Recipe<'_>, lowering: &mut Lowering<'_>) -> Segments {
    let (resources, experts, output) =
        (&mut *lowering.resources, recipe.experts.unwrap_or(1), recipe.sink.value);
    let Recipe { finish, is_streamed, .. } = *recipe;
    let mut segments = Segments { tiles: Vec::new(), finish, is_streamed, arguments: Vec::new() };
    let mut first_output = 0;
    for parts in recipe.parts.chunk_by(|a, b| a.matrix.encoding == b.matrix.encoding) {
        let matrices = parts.iter().map(|part| part.matrix.clone()).collect();
        let mut tiles = match recipe.finish {
            Finish::Gated(_) => Tiles::interleaved(matrices, experts),
            _ => Tiles::stacked(matrices, experts),
        };
        // An operand's padding may hold anything, so it is written too.
        if output.form == Form::Operand && first_output + tiles.outputs == output.width {
            tiles.outputs = output.stride() - first_output;
        }
        let biases: Vec<_> = parts.iter().map(|part| part.bias.as_deref()).collect();
        let biases = biases.iter().any(Option::is_some).then(|| tiles.arrange(&biases));
        let (places, shifts) = match resources.streamed.as_mut().filter(|_| is_streamed) {
            Some(streamed) => (streamed.place(&tiles, biases), Some(streamed.shifts)),
            None => {
                let weights = resources.tiles(&tiles);
                let biases = biases.map(|biases| resources.floats(&biases));
                ([Some(weights), Some(weights.plus(tiles.factors_offset())), biases], None)
            }
        };
        segments.arguments.extend(places.map(Argument::from));
        segments.arguments.extend(arguments![shifts, first_output, tiles.outputs]);
        first_output += tiles.outputs;
        segments.tiles.push(tiles);
    }
    segments
}
