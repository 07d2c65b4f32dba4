//! Lowers [`Project`].

use volano_program::{Kind, Project, Weights};

use super::geometry::{Narrow, normalizer_warps};
use super::product::{Finish, Product, Recipe, WaitsFor};
use super::{Lowered, Lowering};
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::pass::{Pass, TOKEN_BLOCKS, token_block};
use crate::resources::{KernelId, Workspace};
use crate::values::{Form, Sink, Stored};

pub(super) struct Projection {
    /// The kernels' `FloatInput`.
    floats: [Argument; 4],
    operand: Stored,
    /// Fills the operand, unless the input already is one.
    normalize: Option<KernelId>,
    product: Product,
    narrow: Narrow,
    narrow_kernel: KernelId,
}

impl Projection {
    pub fn new(op: &Project, lowering: &mut Lowering<'_>) -> Self {
        Self::writing(op, lowering.value(op.output), lowering)
    }

    /// With `output` in place of the op's own.
    pub fn writing(op: &Project, output: Stored, lowering: &mut Lowering<'_>) -> Self {
        let (mut operand, mut normalize, tokens) =
            (lowering.value(op.input), None, lowering.tokens);
        if operand.form == Form::Floats {
            operand = Stored::temporary(
                lowering.resources,
                Workspace::Operand,
                Form::Operand,
                operand.width,
                tokens,
            );
            let kernel = Kernel::new("normalize")
                .with("COLUMNS", operand.stride())
                .with("WARPS", normalizer_warps(operand));
            normalize = Some(lowering.resources.kernel(kernel));
        }
        let finish = match op.weights {
            Weights::Gated { activation, .. } => Finish::Gated(activation),
            Weights::Stacked(_) => op.curve.map_or(Finish::Plain, Finish::Curved),
        };
        let sink = Sink { value: output, accumulates: op.accumulate };
        let recipe = Recipe {
            parts: &op.weights.parts(),
            finish,
            sink,
            experts: None,
            is_streamed: false,
            tokens,
            block: token_block(tokens),
        };
        let product = Product::new(recipe, lowering);

        let (geometry, segments) = (&product.geometry, &product.segments);
        let narrow =
            Narrow::new(&segments.tiles, geometry.all_tiles(), geometry.slices, lowering.chip);
        let kernel = narrow
            .shape(segments.kernel("project_narrow", product.sink))
            .with("SLICES", geometry.slices);
        let narrow_kernel = lowering.resources.kernel(
            kernel.with("GRAIN", geometry.grain).with("FLOAT_INPUT", normalize.is_some().into()),
        );
        Self {
            floats: lowering.float_input(op.input, op.norm.as_ref()),
            operand,
            normalize,
            product,
            narrow,
            narrow_kernel,
        }
    }
}

impl Lowered for Projection {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let narrow = self
            .narrow
            .spread(pass.tokens)
            .filter(|_| pass.kind == Kind::Generated && pass.block == TOKEN_BLOCKS[0]);
        // Every block of the narrow kernel can convert a token or two itself, which saves a launch.
        let converts = narrow.is_some() && self.normalize.is_some() && pass.tokens <= 2;
        let operand = self.operand.address;
        if let Some(kernel) = self.normalize.filter(|_| !converts) {
            let normalize =
                Launch::new(kernel, [pass.tokens, 1, 1], normalizer_warps(self.operand));
            launches.push(normalize.with(self.floats).with(arguments![operand, pass.block]));
        }
        let Some(spread) = narrow else {
            return self.product.launch(operand, None, WaitsFor::Input, pass, launches);
        };
        let launch = self.product.with_weights(spread.launch(self.narrow_kernel, 1), pass);
        launches.push(
            launch
                .with(self.floats)
                .with(arguments![(!converts).then_some(operand), spread.weight_stages]),
        );
        self.product.separate_gate.iter().for_each(|gate| gate.launch(pass, launches));
    }
}
