//! Throughput against the 99th percentile of latency, as the number of clients rises.

use std::fs;
use std::path::Path;

use anyhow::Result;
use futures_util::future::try_join_all;
use gpulanes::Runtime;
use gpulanes_onnx::{Array, Model, Stream};
use plotters::prelude::*;
use serde::{Deserialize, Serialize};

use crate::load::{self, Round, client, device_round, round, warm_up};

const SILERO: &str = "Silero, f32, host to host";

#[derive(Serialize, Deserialize)]
struct Point {
    model: String,
    max_batch: usize,
    clients: usize,
    per_second: f64,
    p99_ms: f64,
}

/// Prints the median of three rounds.
fn measure(
    (rt, model): (&Runtime, &Model),
    (name, max_batch, clients): (&str, usize, usize),
    round: impl Fn() -> Result<Round>,
) -> Result<()> {
    warm_up(rt, model, &round)?;
    let mut rounds = [round()?, round()?, round()?];
    rounds.sort_by(|a, b| a.us_each.total_cmp(&b.us_each));
    let Round { us_each, latencies } = &mut rounds[1];
    let rank = latencies.len() * 99 / 100;
    let p99_ms = latencies.select_nth_unstable(rank).1.as_secs_f64() * 1e3;
    let point =
        Point { model: name.into(), max_batch, clients, per_second: 1e6 / *us_each, p99_ms };
    println!("{}", serde_json::to_string(&point)?);
    Ok(())
}

pub fn run(rt: &Runtime, network: &Path, silero: &Path) -> Result<()> {
    let name = format!("{}, f16, on the device", load::short_name(network));
    for max_batch in [1, 64] {
        let model = load::network(rt, network, max_batch)?;
        let shape = load::input_shape(&model, 1)?;
        let inputs = (0..256).map(|seed| load::on_device(rt, &load::random(&shape, seed)?));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        for clients in (0..=8).map(|power| 1 << power) {
            let round = || device_round(&model, &inputs[..clients]);
            measure((rt, &model), (&name, max_batch, clients), round)?;
        }
    }

    let (tokio, rate) = (tokio::runtime::Runtime::new()?, Array::new([16_000i64], [])?);
    for max_batch in [1, 64] {
        let model = Model::builder().max_batch(max_batch).load(rt, silero)?;
        let silence = Array::new(vec![0f32; 2 * 128], [2, 1, 128])?;
        let streams = model.streams(1000, [("stateN", "state", silence)])?;
        let call = |seed| Ok((streams.open()?, load::random(&[1, 576], seed)?, rate.clone()));
        let calls = (0..1000).map(call).collect::<Result<Vec<_>>>()?;
        for clients in [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1000] {
            let spawn = |end, (stream, chunk, rate): (Stream, Array, Array)| {
                let request = move || stream.run([("input", &chunk), ("sr", &rate)]);
                tokio.spawn(client(end, move || {
                    let run = request();
                    async { Ok(run.await?) }
                }))
            };
            let all = |end| {
                let tasks = calls[..clients].iter().map(|call| spawn(end, call.clone()));
                tokio.block_on(try_join_all(tasks))?.into_iter().collect()
            };
            measure((rt, &model), (SILERO, max_batch, clients), || round(all, 2))?;
        }
    }
    Ok(())
}

pub fn plot(points: &Path, svg: &Path) -> Result<()> {
    let text = fs::read_to_string(points)?;
    let points = text.lines().map(serde_json::from_str).collect::<Result<Vec<Point>, _>>()?;
    let models = Vec::from_iter(points.chunk_by(|a, b| a.model == b.model));
    let page = SVGBackend::new(svg, (480 * models.len() as u32, 360)).into_drawing_area();
    page.fill(&WHITE)?;
    for (points, panel) in models.iter().zip(page.split_evenly((1, models.len()))) {
        let place = |point: &Point| (point.per_second / 1e3, point.p99_ms);
        let (right, top) =
            (points.iter().map(place)).fold((0.0, 0.0), |a, b| (b.0.max(a.0), b.1.max(a.1)));
        let bottom = points.iter().fold(top, |least, point| point.p99_ms.min(least));
        let mut chart = ChartBuilder::on(&panel)
            .caption(&points[0].model, ("sans-serif", 17))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(52)
            .build_cartesian_2d(0.0..1.15 * right, (0.7 * bottom..1.5 * top).log_scale())?;
        (chart.configure_mesh().max_light_lines(0).x_labels(6))
            .x_label_formatter(&|value| format!("{value:.0}"))
            .x_desc("thousand requests a second")
            .y_desc("99th percentile of latency, ms")
            .draw()?;
        let colours = [RGBColor(200, 90, 20), RGBColor(20, 90, 180)];
        for (line, colour) in points.chunk_by(|a, b| a.max_batch == b.max_batch).zip(colours) {
            let label = if line[0].max_batch == 1 { "without batching" } else { "with batching" };
            (chart.draw_series(
                LineSeries::new(line.iter().map(place), colour.filled()).point_size(3),
            )?)
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour));
            // The points for few clients are the same on both lines.
            chart.draw_series(line.iter().filter(|point| point.clients >= 16).map(|point| {
                let font = ("sans-serif", 11).into_font().color(&colour);
                EmptyElement::at(place(point)) + Text::new(point.clients.to_string(), (6, 0), font)
            }))?;
        }
        chart.configure_series_labels().position(SeriesLabelPosition::LowerRight).draw()?;
    }
    Ok(page.present()?)
}
