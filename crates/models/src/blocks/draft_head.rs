//! The multi-token-prediction head that Qwen 3.5 and later carry beside their layers.

use volano_checkpoint::view;
use volano_program::{Op, Program, Project, Weights};

use crate::{ModelError, Result, decoder::Decoder};

impl Decoder<'_> {
    /// Builds the head around its one `layer`, if the checkpoint has a head. The model runs
    /// without it, so an error is kept for whoever asks for its drafts.
    pub fn draft_head(&mut self, layer: impl FnOnce(&mut Decoder<'_>) -> Result<()>) {
        let head = self.modules.of_draft_head().map(|modules| self.beside(modules));
        self.draft_head = head.map(|head| head.join_and_run(layer).map_err(Into::into));
    }

    fn join_and_run(mut self, layer: impl FnOnce(&mut Self) -> Result<()>) -> Result<Program> {
        let width = self.settings.width;
        let joiner = self.modules.linear("fc", &[width, 2 * width], false)?;
        let name = joiner.name.clone();
        let [for_token, for_hidden] =
            view::halves(&joiner.in_order()?.matrix).ok_or(ModelError::Inseparable(name))?;
        // The first embedding stands for the model's hidden state.
        let [hidden, token] = ["hidden", "token"].map(|purpose| self.value(purpose, width));
        self.embed_into(hidden, 1.0);
        self.embed_into(token, 1.0);
        for (input, norm, matrix) in [
            (hidden, "pre_fc_norm_hidden", for_hidden),
            (token, "pre_fc_norm_embedding", for_token),
        ] {
            let norm = Some(self.modules.norm(norm, width)?);
            let product = Project::new(input, Weights::Stacked(vec![matrix.into()]), self.residual);
            self.program.push(Op::Project(Project { norm, accumulate: input == token, ..product }));
        }
        layer(&mut self)?;
        self.predict(None)?;
        Ok(self.program.finish()?)
    }
}
