//! The server's plain routes, and what needs a gate or a fault, through a socket on the loopback interface.
//! `tests/serve` has the tests of its protocol.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use gpulanes::{Runtime, Token};
use gpulanes_device::DeviceError;
use gpulanes_onnx::Model;
use gpulanes_serve::{Limits, Server};
use gpulanes_tests::onnx::two_outputs;
use gpulanes_tests::sim::{Call, Simulator};
use gpulanes_tests::{Fixture, Gate, on_every_device, wait_until};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

on_every_device!(it_answers_refuses_and_stops, a_client_that_leaves_cancels_its_work);

const ROW: &str = r#"{"x": {"shape": [1, 2], "data": [1, 2]}}"#;

fn send(address: SocketAddr, line: &str, headers: &str, body: &str) -> TcpStream {
    let (mut stream, len) = (TcpStream::connect(address).unwrap(), body.len());
    let usual =
        format!("connection: close\r\ncontent-type: application/json\r\ncontent-length: {len}");
    let request = format!("{line} HTTP/1.1\r\nhost: test\r\n{headers}{usual}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn answer(mut stream: TcpStream) -> (u16, Value) {
    let mut text = String::new();
    // A server that has not read the whole body may reset the connection after its answer.
    _ = stream.read_to_string(&mut text);
    (
        text[9..12].parse().unwrap(),
        serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap(),
    )
}

fn it_answers_refuses_and_stops(fixture: &Fixture) {
    let (rt, token) = (fixture.with_lanes(2), Token::new());
    let model = Model::builder().parse(&rt, two_outputs()).unwrap();
    let executor = tokio::runtime::Runtime::new().unwrap();
    let listener = executor.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
    let mut limits = Limits::default();
    (limits.run_time, limits.body_bytes, limits.requests) = (Duration::from_secs(200), 1000, 1);
    let stopped = async { stopped.await.unwrap_or(()) };
    let server = Server::new(&rt.reading(&token)).limits(limits).plain_routes(model);
    let server = executor.spawn(server.serve(listener, None, stopped));
    let run = |headers: &str, body: &str| answer(send(address, "POST /run", headers, body));
    let expect = |(status, body): (u16, Value), expected, words: &str| {
        assert!(status == expected && body["error"].to_string().contains(words), "{status} {body}");
    };

    let y = json!({"shape": [1, 3], "data": [9.0, 12.0, 15.0]});
    assert_eq!(run("", ROW), (200, json!({"y": y, "z": {"shape": [1, 2], "data": [-1.0, -2.0]}})));
    expect(run("", &ROW.replace('x', "q")), 400, "is unknown");
    expect(run("", &ROW.replace("[1, 2],", "[2],")), 400, "has the shape [2]");
    expect(run("", &ROW.replace("[1, 2],", "[9999999999, 2],")), 400, "but there are 16");
    let mut text = String::new();
    send(address, "POST /run", "", &ROW.replace("2]}", "1e39]}"))
        .read_to_string(&mut text)
        .unwrap();
    assert!(text.ends_with("[-1.0,-Infinity]}}"), "{text}");
    expect(run("", "{"), 400, "EOF");
    expect(run("deadline-ms: soon\r\n", ROW), 400, "no count");
    expect(run("", &format!("{ROW:1001}")), 413, "limit");

    // From here on, every request's tasks wait for the gate.
    let gate = Gate::new(fixture);
    gate.task(&rt.writing(&token)).submit().unwrap();
    expect(run("deadline-ms: 20\r\n", ROW), 504, "deadline");
    let before = rt.stats().pending_tasks;
    let held = send(address, "POST /run", "", ROW);
    wait_until(|| rt.stats().pending_tasks > before);
    expect(run("", ROW), 503, "too many requests");
    assert_eq!(answer(send(address, "GET /health", "", "")).0, 200);

    stop.send(()).unwrap();
    wait_until(|| TcpStream::connect(address).is_err());
    assert!(!server.is_finished());
    drop(gate);
    assert_eq!(answer(held).1["y"], y);
    executor.block_on(server).unwrap().unwrap();
}

/// Serves the model as `m` until the executor is dropped, and waits until that is ready.
fn start(server: Server) -> (tokio::runtime::Runtime, SocketAddr) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(two_outputs().as_ref()).unwrap();
    let executor = tokio::runtime::Runtime::new().unwrap();
    let listener = executor.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    executor.spawn(server.model("m", file.path()).serve(listener, None, std::future::pending()));
    wait_until(|| status(address, "/v2/health/ready") == "200");
    (executor, address)
}

fn status(address: SocketAddr, path: &str) -> String {
    let mut text = String::new();
    send(address, &format!("GET {path}"), "", "").read_to_string(&mut text).unwrap();
    text[9..12].into()
}

const INFER: &str = "POST /v2/models/m/infer";
const INPUTS: &str =
    r#"{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}"#;

fn a_client_that_leaves_cancels_its_work(fixture: &Fixture) {
    // A request stays in the queue until a second one fills its batch.
    let (rt, gated) = (fixture.with_lanes(2), Model::builder().max_wait(Duration::from_secs(3600)));
    let (_executor, address) = start(Server::new(&rt).loading(gated, 2));
    let has_pending = |count: usize| {
        let mut text = String::new();
        send(address, "GET /metrics", "", "").read_to_string(&mut text).unwrap();
        text.contains(&format!("pending_request_count{{model=\"m\",version=\"1\"}} {count}\n"))
    };
    let leaving = send(address, INFER, "", INPUTS);
    wait_until(|| has_pending(1));
    drop(leaving);
    wait_until(|| has_pending(0));
    // If the first request were still there, one of these two would never get its batch.
    for staying in [(); 2].map(|()| send(address, INFER, "", INPUTS)) {
        assert_eq!(answer(staying).0, 200);
    }
}

#[test]
fn a_lost_device_fails_the_health_routes() {
    let simulator = Simulator::new(0);
    let rt = Runtime::builder().backend(Arc::new(simulator.clone())).build().unwrap();
    let (_executor, address) = start(Server::new(&rt));
    simulator.fail(
        Call::IsFinished,
        0,
        DeviceError::Call { call: "a query", status: "odd".into() },
    );
    assert_eq!(answer(send(address, INFER, "", INPUTS)).0, 503);
    for path in ["/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"] {
        assert_eq!(status(address, path), "503");
    }
}
