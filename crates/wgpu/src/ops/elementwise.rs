//! The small ops, which move, scale and combine elements.

use volano_program::{
    Adjust, Blend, Embed, Locate, Matrix, Mix, Normalize, Permute, Pixels, Pool, Select, Spread,
    StandIn, Value,
};

use super::Lowering;
use crate::call::Call;
use crate::chain::Role;
use crate::resources::{CONSTANTS, Chunk, Workspace};
use crate::tiles::{TILE_ROWS, Tiles};

impl Lowering<'_> {
    /// Completes a call that uses `shaders/lib/columns.wgsl`.
    fn push_columns(&mut self, call: Call, output: Value) {
        let output = self.value(output);
        self.push(call.output(output).across(output.width));
    }

    /// One call for each buffer of a table.
    fn look_up(&mut self, call: Call, table: &Matrix, output: Value) {
        let tiles = Tiles::new(vec![table.clone().into()], 1);
        for Chunk { buffer, range } in self.resources.weights(&tiles, false) {
            let rows = [("first_row", TILE_ROWS * range.start), ("rows", TILE_ROWS * range.len())];
            let call = tiles.describe(call.clone()).reads("weights", buffer).numbers(rows);
            self.push_columns(call, output);
        }
    }

    /// A call whose input is the step's stand-ins, if they are `wanted` and it has any.
    fn with_stand_ins(&self, name: &'static str, wanted: bool) -> Call {
        let (buffer, stride) = match self.context.role {
            Role::Model { stand_ins, .. } if wanted => (stand_ins, self.program.embedding_width()),
            _ => (CONSTANTS, 0),
        };
        self.placed(name).reads("input", buffer).number("input_stride", stride)
    }

    pub(super) fn embed(&mut self, op: &Embed) {
        let call = self.with_stand_ins("embed", self.index == 0).float("scale", op.scale);
        self.look_up(call.number("last_id", self.program.token_ids() - 1), &op.table, op.output);
    }

    pub(super) fn stand_in(&mut self, op: &StandIn) {
        let call = self.with_stand_ins("stand_in", true).number("start", op.start);
        self.push_columns(call.number("accumulates", op.accumulate), op.output);
    }

    pub(super) fn select(&mut self, op: &Select) {
        self.push_columns(self.placed("select").input(self.value(op.input)), op.output);
    }

    pub(super) fn permute(&mut self, op: &Permute) {
        let call = Call::new("permute").input(self.value(op.input)).reads("order", CONSTANTS);
        let order_at = self.resources.constant(&op.order);
        self.push_columns(call.number("order_at", order_at), op.output);
    }

    pub(super) fn adjust(&mut self, op: &Adjust) {
        let call = Call::new("adjust").input(self.value(op.input)).reads("constants", CONSTANTS);
        let finite = op.settings.iter().map(|all| all.map(|x| x.clamp(f32::MIN, f32::MAX)));
        let settings_at = self.resources.constant(&finite.collect::<Vec<_>>());
        self.push_columns(call.number("settings_at", settings_at), op.output);
    }

    pub(super) fn mix(&mut self, op: &Mix) {
        let output = self.value(op.output);
        let run = op.terms.iter().find_map(|term| Some(term.norm.as_ref()?.weight.len()));
        let run = run.unwrap_or(output.width);
        let names = [
            ("first", "first_scale", ["first_norm_at", "first_epsilon"]),
            ("second", "second_scale", ["second_norm_at", "second_epsilon"]),
        ];
        let mut call =
            Call::new("mix").reads("constants", CONSTANTS).writes("output", output.buffer);
        for (term, (input, scale, norm)) in op.terms.iter().zip(names) {
            call = call.writes(input, self.value(term.input).buffer).float(scale, term.scale);
            call = self.resources.with_norm(call, norm, term.norm.as_ref());
        }
        let call = call.numbers([("run", run), ("stride", output.stride())]);
        self.push(call.per_token(output.width / run));
    }

    pub(super) fn normalize(&mut self, op: &Normalize) {
        let output = self.value(op.output);
        let call = Call::new("normalize")
            .reads("input", self.value(op.input).buffer)
            .reads("constants", CONSTANTS)
            .writes("output", output.buffer)
            .numbers([
                ("run", op.run),
                ("stride", output.stride()),
                ("centered", op.centered.into()),
            ])
            .number("bias_at", self.resources.optional(op.bias.as_ref()))
            .per_token(output.width / op.run);
        let call = self.resources.with_norm(call, ["norm_at", "epsilon"], Some(&op.norm));
        self.push(call);
    }

    pub(super) fn blend(&mut self, op: &Blend) {
        let [streams, gates, output] = [op.streams, op.gates, op.output].map(|it| self.value(it));
        let call = Call::new("blend").input(streams).reads("gates", gates.buffer);
        self.push_columns(call.number("streams", streams.width / output.width), op.output);
    }

    pub(super) fn spread(&mut self, op: &Spread) {
        let (input, streams) = (self.value(op.input), self.value(op.output));
        let count = streams.width / input.width;
        let shares = self.resources.workspace(Workspace::First, self.tokens() * count);
        let call = Call::new("spread_shares")
            .input(streams)
            .reads("constants", CONSTANTS)
            .writes("shares", shares)
            .numbers([("streams", count), ("stream_width", input.width)])
            .number("weights_at", self.resources.constant(&op.weights))
            .float("epsilon", op.epsilon);
        self.push(call.per_token(count));
        let call = Call::new("spread").input(input).reads("shares", shares);
        self.push_columns(call.number("stream_width", input.width), op.output);
    }

    pub(super) fn pixels(&mut self, op: &Pixels) {
        let Role::Tower { pixels, .. } = self.context.role else { unreachable!("it is a tower's") };
        let call = Call::new("pixels")
            .reads("bytes", pixels)
            .reads("constants", CONSTANTS)
            .number("scales_at", self.resources.constant(&op.scale))
            .number("shifts_at", self.resources.constant(&op.shift));
        self.push_columns(call, op.output);
    }

    pub(super) fn locate(&mut self, op: &Locate) {
        let Role::Tower { corners, .. } = self.context.role else {
            unreachable!("it is a tower's")
        };
        self.look_up(Call::new("locate").reads("corners", corners), &op.table, op.output);
    }

    pub(super) fn pool(&mut self, op: &Pool) {
        let input = self.value(op.input);
        let call = Call::new("pool").input(input);
        self.push_columns(
            call.numbers([("patches", op.patches), ("input_width", input.width)]),
            op.output,
        );
    }
}
