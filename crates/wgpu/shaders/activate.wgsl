// Applies an `Activation` to a gate and its partner, or a `Curve` to the gate alone.
// uses: sink

const THREADS = 256u;
const SILU = 0u; const GELU = 1u; const CLAMPED_SILU = 2u; const CAP = 3u; const EXACT_GELU = 4u;

var<storage> gates: array<f32>;
var<storage> ups: array<f32>;

// The complement of the error function of a positive number, within 2e-7 (Abramowitz and Stegun, 7.1.26).
fn erfc(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.3275911 * x);
  let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  return t * series * exp(-x * x);
}

fn activated(gate: f32, up: f32) -> f32 {
  switch p.function {
    case SILU: { return p.slope * gate * sigmoid(p.slope * gate) * up; }
    case GELU: { return gate * sigmoid(1.5957692 * (gate + 0.044715 * gate * gate * gate)) * up; }
    case CLAMPED_SILU: {
      let limited = min(gate, p.limit);
      return limited * sigmoid(p.slope * limited) * (clamp(up, -p.limit, p.limit) + 1.0);
    }
    case CAP: { return p.limit * tanh(clamp(gate / p.limit, -15.0, 15.0)); }
    default: {
      let tail = 0.5 * erfc(abs(gate) * 0.70710678);
      return gate * select(1.0 - tail, tail, gate < 0.0);
    }
  }
}

fn run(block: vec3u) {
  let column = block.x * THREADS + thread;
  var value = 0.0;
  if column < p.width {
    let gate = gates[block.y * p.gate_stride + column];
    var up = 1.0;
    if p.up_start != NONE { up = ups[block.y * p.up_stride + p.up_start + column]; }
    value = spoiled(activated(gate, up), !is_finite(gate) || !is_finite(up));
    if p.accumulates != 0u { value += output[block.y * p.output_stride + column]; }
  }
  put(block.y, column, value);
}
