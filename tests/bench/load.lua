-- For wrk. Arguments: the method, how many ids to go round, the first of them, and a POST's body.
-- With any ids, each request's path ends in the next one. The summary is a line of JSON.

function init(args)
  wrk.method = args[1]
  local count, first, sent = tonumber(args[2]), tonumber(args[3]), 0
  if wrk.method == "POST" then wrk.body = args[4] end -- even an empty body gives it a Content-Length
  if count > 0 then
    local before, after = wrk.format(nil, wrk.path .. "\0"):match("^(.-)%z(.*)$")
    request = function()
      sent = sent + 1
      return before .. (first + sent % count) .. after
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "seconds": %f, "p99": %f, "refused": %d, "broken": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e6, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout
  ))
end
