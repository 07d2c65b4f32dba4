//! Lowers [`Embed`].

use volano_program::Embed;

use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::plan::{Lowered, Lowering, Pass, Tables};
use crate::resources::KernelId;
use crate::{tiles::Tiles, values::Stored};

pub(super) struct Lookup {
    kernel: KernelId,
    tables: Tables,
    output: Stored,
    weights: [Argument; 4],
}

impl Lookup {
    pub fn new(op: &Embed, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        let (output, tiles) = (lowering.value(op.output), Tiles::stacked(vec![op.table.clone()])?);
        let resources = &mut *lowering.resources;
        let table = resources.tiles(&tiles);
        let stand_ins = lowering.tables.stand_ins;
        Ok(Self {
            kernel: resources.kernel(Kernel::new("embed").defining("CODEC", tiles.codec)),
            tables: lowering.tables,
            output,
            weights: arguments![table, table.plus(tiles.factors_offset()), stand_ins, output.width],
        })
    }
}

impl Lowered for Lookup {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let warps = if pass.tokens > 256 { 8 } else { 32 };
        // This one wait is what lets every later kernel read the step before it awaits its input.
        let launch = Launch::new(self.kernel, [pass.tokens, 1, 1], warps).after_everything();
        launches.push(
            launch
                .with(self.output.sink(pass, false))
                .with(arguments![self.tables.places(pass)])
                .with(self.weights),
        );
    }
}
