//! A vision tower of any shape, with seeded weights.

use volano_program::{
    Attention, Curve, Encoding, Locate, Matrix, Normalize, Op, Picture, Pixels, Places, Pool,
    ProgramBuilder, Project, Rotary, Tiling, Tower, Value, Weights,
};

use crate::seeded::{BF16, Seeded, rotary};

/// The shape of a tower. The default is tiny, and suits [`crate::Decoder::default`].
#[derive(Clone, Copy, Debug)]
pub struct TowerShape {
    /// Pairs of attention and feed-forward blocks.
    pub layers: usize,
    /// Heads of every kind.
    pub heads: usize,
    /// Elements of a head. The residual stream is as wide as all of them.
    pub head_width: usize,
    /// Elements inside a feed-forward block.
    pub feed_forward: usize,
    /// How it cuts up an image.
    pub tiling: Tiling,
    /// Whether a token is the mean of its patches, rather than all of them.
    pub averages: bool,
    /// Elements of each output.
    pub output_width: usize,
    /// How many of the first layers give an output of their own, after that of the last.
    pub deep_stack: usize,
    /// That of every matrix.
    pub encoding: Encoding,
}

impl Default for TowerShape {
    fn default() -> Self {
        let places = Places::Stretched { side: 5 };
        Self {
            layers: 2,
            heads: 2,
            head_width: 24,
            feed_forward: 77,
            tiling: Tiling { patch: 4, merge: 2, most_tokens: 256, places },
            averages: false,
            output_width: 64,
            deep_stack: 0,
            encoding: BF16,
        }
    }
}

impl TowerShape {
    /// That of Qwen3.5-9B, which has 27 layers.
    pub fn qwen3_5_9b(layers: usize) -> Self {
        let places = Places::Stretched { side: 48 };
        Self {
            layers,
            heads: 16,
            head_width: 72,
            feed_forward: 4304,
            tiling: Tiling { patch: 16, merge: 2, most_tokens: 4096, places },
            output_width: 4096,
            ..Self::default()
        }
    }

    /// A picture of noise, so many tokens down and across.
    pub fn picture(&self, [down, across]: [usize; 2], seed: u64) -> Picture {
        let [height, width] = [down, across].map(|tokens| tokens * self.tiling.token_side());
        let mut rgb = vec![0; 3 * height * width];
        fastrand::Rng::with_seed(seed).fill(&mut rgb);
        Picture { width, rgb }
    }

    /// Builds the tower. Its weights are made as they are read.
    ///
    /// # Panics
    /// If the shapes do not fit each other or the encoding.
    pub fn tower(&self) -> Tower {
        let (width, patch) = (self.heads * self.head_width, 3 * self.tiling.patch.pow(2));
        let mut builder = ProgramBuilder::default();
        let [pixels, residual, normal, heads, attended, hidden] =
            [patch, width, width, 3 * width, width, self.feed_forward].map(|w| builder.value(w));
        let mut tower = Builder { shape: *self, seeded: Seeded::new(1), builder, residual, normal };

        let (scale, shift) = ([0.012, 0.016, 0.01], [-1.5, -2.0, -1.0]);
        tower.builder.push(Op::Pixels(Pixels { scale, shift, output: pixels }));
        tower.project([pixels, residual], [patch, width], None, false);
        let table = Matrix::random(self.tiling.places.rows(), width, BF16, 1.0, 2);
        tower.builder.push(Op::Locate(Locate { table, output: residual }));
        let mut outputs = Vec::new();
        for layer in 0..self.layers {
            tower.normalize();
            tower.project([normal, heads], [width, 3 * width], None, false);
            let turns = rows_and_columns(self.head_width);
            let op =
                Attention::new(heads, attended, self.heads, self.heads, self.head_width, turns);
            // Sharper than usual, so that a patch's output is not just the mean of all.
            tower.builder.push(Op::Attention(Attention {
                both_ways: true,
                scale: 2.0 * op.scale,
                ..op
            }));
            tower.project([attended, residual], [width, width], None, true);
            tower.normalize();
            tower.project([normal, hidden], [width, self.feed_forward], Some(Curve::Gelu), false);
            tower.project([hidden, residual], [self.feed_forward, width], None, true);
            outputs.extend((layer < self.deep_stack).then(|| tower.merge()));
        }
        outputs.insert(0, tower.merge());
        tower.builder.finish_tower(self.tiling, outputs).expect("a tower's shapes fit")
    }
}

/// A tower under construction.
struct Builder {
    shape: TowerShape,
    seeded: Seeded,
    builder: ProgramBuilder,
    residual: Value,
    normal: Value,
}

impl Builder {
    fn normalize(&mut self) {
        let run = self.shape.heads * self.shape.head_width;
        let (norm, bias) = (self.seeded.norm(run), Some(self.seeded.floats(run, 0.3)));
        let (input, output) = (self.residual, self.normal);
        self.builder.push(Op::Normalize(Normalize {
            input,
            norm,
            run,
            centered: true,
            bias,
            output,
        }));
    }

    fn project(
        &mut self,
        [input, output]: [Value; 2],
        [columns, rows]: [usize; 2],
        curve: Option<Curve>,
        accumulate: bool,
    ) {
        let weights =
            Weights::Stacked(vec![self.seeded.linear(rows, columns, self.shape.encoding, true)]);
        self.builder.push(Op::Project(Project {
            curve,
            accumulate,
            ..Project::new(input, weights, output)
        }));
    }

    /// Makes an output of the residual stream as it stands.
    fn merge(&mut self) -> Value {
        let TowerShape { heads, head_width, tiling, averages, output_width, .. } = self.shape;
        let patches = tiling.merge.pow(2);
        let width = heads * head_width * if averages { 1 } else { patches };
        let [pooled, hidden, output] = [width, width, output_width].map(|w| self.builder.value(w));
        self.normalize();
        self.builder.push(Op::Pool(Pool { input: self.normal, patches, averages, output: pooled }));
        self.project([pooled, hidden], [width, width], Some(Curve::ExactGelu), false);
        self.project([hidden, output], [width, output_width], None, false);
        output
    }
}

/// Half of a head's pairs turn by the row, and half by the column.
fn rows_and_columns(width: usize) -> Rotary {
    let axes = [1, 2].into_iter().flat_map(|axis| vec![axis; width / 4]).collect();
    Rotary { axes, ..Rotary::new(rotary(width / 2).frequencies.repeat(2).into()) }
}
