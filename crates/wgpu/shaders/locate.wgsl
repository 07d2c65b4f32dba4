// Adds four weighted rows of a table to each patch.
// uses: columns table

struct Corner { row: u32, weight: f32 }

var<storage> corners: array<Corner>;

fn write(token: u32, column: u32) {
  var sum = 0.0;
  for (var index = 4u * token; index < 4u * token + 4u; index++) {
    let corner = corners[index];
    if holds(corner.row) { sum += corner.weight * element(corner.row, column); }
  }
  add(token, column, sum);
}
