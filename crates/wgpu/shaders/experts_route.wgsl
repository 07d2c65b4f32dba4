// Chooses a token's experts, and makes a job of each choice in case they are not to be sorted.

const THREADS = 256u;

var<storage> scores: array<f32>;
// An expert, and the bits of its weight.
var<storage> choices: array<vec2u>;
var<storage> jobs: array<vec4u>;
var<storage> order: array<vec2u>;

var<workgroup> keys: array<u32, MOST_EXPERTS>;
var<workgroup> ranks: array<u32, MOST_EXPERTS>;

fn run(block: vec3u) {
  var largest = 0u;
  for (var expert = thread; expert < p.experts; expert += THREADS) {
    let score = scores[block.y * p.stride + expert];
    keys[expert] = to_key(score);
    largest = max(largest, select(NONE, to_key(score), is_finite(score)));
  }
  let peak = from_key(max_all(largest));
  var mass = 0.0;
  for (var expert = thread; expert < p.experts; expert += THREADS) {
    let own = keys[expert];
    var rank = 0u;
    for (var other = 0u; other < p.experts; other++) {
      rank += u32(keys[other] > own || (keys[other] == own && other < expert));
    }
    ranks[expert] = rank;
    if rank < p.chosen || p.renormalize == 0u { mass += exp(from_key(own) - peak); }
  }
  mass = sum_all(mass);
  for (var expert = thread; expert < p.experts; expert += THREADS) {
    if ranks[expert] >= p.chosen { continue; }
    var weight = exp(from_key(keys[expert]) - peak) / mass;
    if p.scales_at != NONE { weight *= constants[p.scales_at + expert]; }
    let choice = block.y * p.chosen + ranks[expert];
    choices[choice] = vec2u(expert, bitcast<u32>(spoiled(weight, !is_finite(peak))));
    jobs[choice] = vec4u(expert, choice, 1u, 0u);
    order[choice] = vec2u(block.y, choice);
  }
}
