// Adds up a token's weighted experts by rank, and then the shared one.
// uses: columns

var<storage> choices: array<vec2u>;
var<storage> scores: array<f32>;
var<storage> shared_result: array<f32>;

fn write(token: u32, column: u32) {
  var sum = 0.0;
  for (var choice = token * p.chosen; choice < (token + 1u) * p.chosen; choice++) {
    sum = fma(bitcast<f32>(choices[choice].y), input[choice * p.input_stride + column], sum);
  }
  if p.shared_score != NONE {
    let weight = sigmoid(scores[token * p.scores_stride + p.shared_score]);
    sum = fma(weight, shared_result[token * p.input_stride + column], sum);
  }
  if p.accumulates != 0u { add(token, column, sum); } else { store(token, column, sum); }
}
