// Orders all choices by expert, and cuts each expert's into jobs. Their order within an expert varies
// from run to run, which changes no result.

const THREADS = 256u;

var<storage> choices: array<vec2u>;
var<storage> jobs: array<vec4u>;
var<storage> order: array<vec2u>;

var<workgroup> counts: array<atomic<u32>, MOST_EXPERTS>;
var<workgroup> cursors: array<atomic<u32>, MOST_EXPERTS>;

fn run(block: vec3u) {
  let count = p.tokens * p.chosen;
  let each = select(NARROW_TOKENS, WIDE_TOKENS, p.is_prompt != 0u);
  for (var expert = thread; expert < p.experts; expert += THREADS) { atomicStore(&counts[expert], 0u); }
  workgroupBarrier();
  for (var choice = thread; choice < count; choice += THREADS) { atomicAdd(&counts[choices[choice].x], 1u); }
  workgroupBarrier();
  // The choices and the jobs before each expert.
  var before = vec2u();
  for (var expert = 0u; expert < p.experts; expert++) {
    let own = atomicLoad(&counts[expert]);
    if expert % THREADS == thread {
      atomicStore(&cursors[expert], before.x);
      for (var done = 0u; done < own; done += each) {
        jobs[before.y + done / each] = vec4u(expert, before.x + done, min(each, own - done), 0u);
      }
    }
    before += vec2u(own, divide_up(own, each));
  }
  for (var job = before.y + thread; job < count; job += THREADS) { jobs[job] = vec4u(); }
  workgroupBarrier();
  for (var choice = thread; choice < count; choice += THREADS) {
    order[atomicAdd(&cursors[choices[choice].x], 1u)] = vec2u(choice / p.chosen, choice);
  }
}
