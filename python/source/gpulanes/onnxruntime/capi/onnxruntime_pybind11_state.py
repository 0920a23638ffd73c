"""The exceptions of gpulanes, and the classes of options, under onnxruntime's names."""

from gpulanes import errors
from gpulanes.onnxruntime import _options, _session

EPFail = errors.DeviceLost
Fail = RuntimeException = errors.Error
InvalidArgument = errors.InvalidArgument
InvalidGraph = InvalidProtobuf = errors.InvalidModel
NoSuchFile = errors.UnreadableFile
NotImplemented = errors.Unsupported

ExecutionMode = _options.ExecutionMode
GraphOptimizationLevel = _options.GraphOptimizationLevel
NodeArg = _session.NodeArg
RunOptions = _options.RunOptions
SessionOptions = _options.SessionOptions
