// The entry point, and reductions over the workgroup, with subgroups of any width from four up.

// The subgroup's index, the index in it, and how many there are.
var<private> subgroup: vec3u;
var<workgroup> partials: array<u32, THREADS / 4u>;

@compute @workgroup_size(THREADS)
fn main(
  @builtin(workgroup_id) block: vec3u,
  @builtin(local_invocation_index) index: u32,
  @builtin(subgroup_id) own: u32,
  @builtin(subgroup_invocation_id) lane: u32,
  @builtin(num_subgroups) count: u32,
) {
  thread = index;
  subgroup = vec3u(own, lane, count);
  run(block + vec3u(0u, p.skipped, 0u));
}

fn publish(partial: u32) {
  workgroupBarrier();
  if subgroup.y == 0u { partials[subgroup.x] = partial; }
  workgroupBarrier();
}

// Every thread calls these, and gets the same bits.
fn sum_all(own: f32) -> f32 {
  publish(bitcast<u32>(subgroupAdd(own)));
  var sum = 0.0;
  for (var i = 0u; i < subgroup.z; i++) { sum += bitcast<f32>(partials[i]); }
  return sum;
}

fn max_all(own: u32) -> u32 {
  publish(subgroupMax(own));
  var largest = 0u;
  for (var i = 0u; i < subgroup.z; i++) { largest = max(largest, partials[i]); }
  return largest;
}
