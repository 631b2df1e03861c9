-- Has wrk send as many requests at once as its argument says.
function init(arguments)
    batch = wrk.format():rep(tonumber(arguments[1]))
end

function request()
    return batch
end
