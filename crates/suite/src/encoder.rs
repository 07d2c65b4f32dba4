//! Towers against their definition, and beside a running model.

use std::thread;

use volano_program::{Device, Picture, Places, Tiling, reference::Reference};

use crate::{
    Decoder, TowerShape,
    ops::relative_error,
    report::{Checked, Report, ensure, same},
    request::Request,
    rig::{CAPACITY, Rig},
    seeded::INT8,
};

/// Pictures of many shapes, smaller ones after larger, through towers of both kinds.
pub fn towers(device: &dyn Device, tolerance: f32) {
    let tiny = TowerShape::default();
    let pooled =
        Tiling { patch: 2, merge: 3, most_tokens: 36, places: Places::Axes { length: 40 } };
    let wide = Tiling { patch: 8, most_tokens: 36, ..tiny.tiling };
    let shapes = [
        TowerShape { deep_stack: 2, layers: 3, ..tiny },
        TowerShape { heads: 3, head_width: 72, tiling: pooled, averages: true, ..tiny },
        TowerShape { head_width: 64, feed_forward: 96, tiling: wide, encoding: INT8, ..tiny },
    ];
    Report::run(device.name(), |report| {
        for shape in shapes {
            let grids = [[3, 5], [4, 9], [1, 1], [13, 1], [4, 4]];
            report.case(format!("{shape:?}"), |_| compare(device, tolerance, shape, &grids));
        }
        report.case("beside a model", |_| beside_a_model(device));
        Ok(())
    });
}

/// One layer at a well-known width, with patches enough for a back end's largest tiles. It is
/// heavy, so [`crate::backend_tests!`] leaves it out.
pub fn tower_at_published_width(device: &dyn Device, tolerance: f32) {
    let shape = TowerShape::qwen3_5_9b(1);
    Report::run(device.name(), |_| compare(device, tolerance, shape, &[[11, 15], [2, 3]]));
}

fn compare(
    device: &dyn Device,
    tolerance: f32,
    shape: TowerShape,
    grids: &[[usize; 2]],
) -> Checked {
    let tower = shape.tower();
    ensure(device.tower_footprint(&tower)? > 0, || "it takes no memory".into())?;
    let mut encoder = device.load_tower(&tower, &|_| {})?;
    let mut definition = Reference.load_tower(&tower, &|_| {})?;
    // Independent errors add in quadrature, and each layer has four products.
    let tolerance = tolerance * (shape.layers as f32 + 1.0).sqrt();
    let first = encoder.encode(&shape.picture(grids[0], 0))?;
    for (seed, &grid) in (1..).zip(grids) {
        let picture = shape.picture(grid, seed);
        let (got, expected) = (encoder.encode(&picture)?, definition.encode(&picture)?);
        ensure(got.len() == expected.len(), || format!("{grid:?} gave {} elements", got.len()))?;
        let parts = got.chunks(shape.output_width).zip(expected.chunks(shape.output_width));
        let error =
            parts.map(|(got, expected)| relative_error(got, expected, None)).fold(0.0, f32::max);
        println!("largest error {error:.1e} in a tower's {grid:?} tokens");
        ensure(error <= tolerance, || format!("{grid:?} is off by {error:.2e}"))?;
    }
    let too_large = shape.picture([shape.tiling.most_tokens + 1, 1], 0);
    let ragged = Picture { width: 1, rgb: vec![0; 3] };
    let is_refused = [too_large, ragged].iter().all(|picture| encoder.encode(picture).is_err());
    ensure(is_refused, || "a picture that does not fit was taken".into())?;
    same("the first picture again", &encoder.encode(&shape.picture(grids[0], 0))?, &first)
}

/// Neither changes the other's bits, and the tower may be loaded second.
fn beside_a_model(device: &dyn Device) -> Checked {
    let shape = TowerShape::default();
    let rig = &mut Rig::load(device, &Decoder::default().program(), CAPACITY)?;
    let mut encoder = device.load_tower(&shape.tower(), &|_| {})?;
    let (picture, request) = (shape.picture([5, 7], 0), Request::new(1, 70, 40, rig.vocabulary));
    let (vectors, reply) = (encoder.encode(&picture)?, request.answer(rig)?);
    thread::scope(|scope| {
        let encoding = scope.spawn(|| [(); 8].map(|()| encoder.encode(&picture)));
        same("the reply", &request.answer(rig)?, &reply)?;
        let encoded = encoding.join().map_err(|_| "the encoder panicked")?;
        encoded.into_iter().try_for_each(|got| same("the vectors", &got?, &vectors))
    })
}
