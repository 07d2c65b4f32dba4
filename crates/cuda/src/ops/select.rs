//! Lowers [`Select`].

use volano_program::Select;

use crate::compiler::Kernel;
use crate::launch::{Launch, arguments};
use crate::plan::{Lowered, Lowering, Pass, Tables};
use crate::{resources::KernelId, values::Stored};

pub(super) struct Selection {
    kernel: KernelId,
    tables: Tables,
    input: Stored,
    output: Stored,
}

impl Selection {
    pub fn new(op: &Select, lowering: &mut Lowering<'_>) -> Self {
        Self {
            kernel: lowering.resources.kernel(Kernel::new("select")),
            tables: lowering.tables,
            input: lowering.value(op.input),
            output: lowering.value(op.output),
        }
    }
}

impl Lowered for Selection {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let quads = self.input.stride() / 4;
        let launch = Launch::new(self.kernel, [pass.tokens, 1, 1], quads.div_ceil(32).min(32));
        launches.push(launch.with(arguments![
            self.tables.places(pass),
            self.input.address,
            self.output.address,
            quads
        ]));
    }
}
