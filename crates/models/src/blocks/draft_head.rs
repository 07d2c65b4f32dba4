//! The multi-token-prediction head that Qwen 3.5 and later carry beside their layers.

use volano_checkpoint::view;
use volano_program::{Op, Program, StandIn};

use crate::{ModelError, Result, decoder::Decoder, graph::Input, linear::Stored};

impl Decoder<'_> {
    /// Builds the head around its one `layer`, if the checkpoint has a head. The model runs
    /// without it, so an error is kept for whoever asks for its drafts.
    pub fn draft_head(&mut self, layer: impl FnOnce(&mut Decoder<'_>) -> Result<()>) {
        let head = self.modules.of_draft_head().map(|modules| self.beside(modules));
        self.draft_head = head.map(|head| head.join_and_run(layer).map_err(Into::into));
    }

    fn join_and_run(mut self, layer: impl FnOnce(&mut Self) -> Result<()>) -> Result<Program> {
        let (width, [for_token, for_hidden]) = (self.settings.width, self.joiners()?);
        let all = width * self.streams.map_or(1, |streams| streams.count);
        let hidden_norm = self.modules.norm("pre_fc_norm_hidden", all)?;
        let token_norm = self.modules.norm("pre_fc_norm_embedding", width)?;
        let (hidden, token) = (self.graph.own_value(all), self.graph.own_value(width));
        let for_one_stream = self.streams.is_none();
        // The first op stands for the model's hidden state.
        if for_one_stream {
            self.embed_into(hidden, 1.0);
        } else {
            self.graph.push(Op::StandIn(StandIn { start: 0, output: hidden, accumulate: false }));
        }
        self.embed_into(token, 1.0);
        let token = Input { value: token, norm: Some(token_norm) };
        if for_one_stream {
            let hidden = Input { value: hidden, norm: Some(hidden_norm) };
            self.graph.project_into(hidden, for_hidden, self.residual, false)?;
            self.graph.project_into(token, for_token, self.residual, true)?;
        } else {
            let token = self.graph.project(token, vec![for_token], "joined")?;
            self.residual = self.graph.repeat(token, all, "streams");
            let hidden = self.graph.normalize(hidden, hidden_norm, width, None);
            for start in (0..all).step_by(width) {
                let own = (start..start + width).map(|index| index as u32).collect();
                let stream = self.graph.gather(hidden, own, "stream");
                let product = self.graph.project(stream, vec![for_hidden.clone()], "joined")?;
                self.graph.add_at(product, start, self.residual);
            }
        }
        layer(&mut self)?;
        self.predict(None)?;
        Ok(self.graph.program.finish()?)
    }

    /// What multiplies the token, and what the hidden state. They may be halves of one layer.
    fn joiners(&mut self) -> Result<[Stored; 2]> {
        let width = self.settings.width;
        if self.modules.has("fc_hidden") {
            let mut linear = |module| self.modules.linear(module, &[width, width], false);
            return Ok([linear("fc_embedding")?, linear("fc_hidden")?]);
        }
        let joiner = self.modules.linear("fc", &[width, 2 * width], false)?;
        let name = joiner.name.clone();
        let halves = view::halves(&joiner.in_order()?.matrix);
        let halves = halves.ok_or_else(|| ModelError::Inseparable(name.clone()))?;
        Ok(halves.map(|half| Stored::new(&name, half)))
    }
}
