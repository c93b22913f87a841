-- A Wireshark dissector for rdsd's sessions, and for the RDS header of a Linux kernel.
--
--   tshark -X lua_script:rds.lua -r FILE
--
-- docs/capture.md lists the fields. The formats are in docs/wire-protocol.md and docs/udp.md.
-- Every name starts with "rdsd", which leaves "rds" to Wireshark. It needs no bit operators, which
-- differ between the versions of Lua that Wireshark has used.

local session = Proto("rdsd", "rdsd session")
local transport = Proto("rdsd_rc", "rdsd reliable connection")
local tapped = Proto("rdsd_tap", "rdsd captured message")
local linux = Proto("rdsd_linux", "Linux kernel RDS, as rdsd meets it")

local DEFAULT_PORT, ROCE_PORT, TAP_PROTOCOL = 16385, 4791, 253
local MAX_RUN, MAX_DATAGRAM, PREFIX, MAD = 32768, 1048576, 4, 256
local PSNS = 16777216

-- Bytes -----------------------------------------------------------------------------------------

-- The versions of Lua differ in how a pattern names a zero byte.
local ZERO = ("\0"):find("%z") and "%z" or "\0"
local NOT_ZERO = "[^" .. ZERO .. "]"

-- A message is { bytes = what was captured of it, length = how long it was }. Offsets count from 0.
local function message_of(tvb, at, length)
    local captured = math.min(length, tvb:len() - at)
    return { bytes = captured > 0 and tvb:raw(at, captured) or "", length = length }
end

local function number(bytes, at, size)
    local value = 0
    for index = at + 1, at + size do
        value = value * 256 + bytes:byte(index)
    end
    return value
end

local function has_bit(value, bit)
    return value % (2 * bit) >= bit
end

-- As much of a range as was captured.
local function clip(tvb, at, size)
    at = math.min(at, tvb:len())
    size = math.min(size, tvb:len() - at)
    return size > 0 and tvb(at, size) or tvb(0, 0)
end

local function declare(proto, prefix, list)
    local by_name, all = {}, {}
    for _, it in ipairs(list) do
        local name, kind, label = it[1], it[2], it[3]
        by_name[name] = ProtoField[kind](prefix .. "." .. name, label, it[4], it[5], it[6])
        all[#all + 1] = by_name[name]
    end
    proto.fields = all
    return by_name
end

-- Adds the fields of a layout, a list of { name, size }, as far as they were captured.
local function add_fields(tree, fields, layout, tvb, at)
    for _, it in ipairs(layout) do
        if it[1] and at + it[2] <= tvb:len() then
            tree:add(fields[it[1]], tvb(at, it[2]))
        end
        at = at + it[2]
    end
end

local function add_generated(tree, field, range, value)
    return tree:add(field, range, value):set_generated()
end

local function set_columns(pinfo, protocol, info)
    pinfo.cols.protocol:set(protocol)
    pinfo.cols.info:set(info)
end

-- Session frames: reading -----------------------------------------------------------------------

local WHOLE, FIRST, NEXT = 1, 2, 3
local RUN, MORE = 2, 3

local WATCH = { { "watch.socket", 8 }, { "watch.port", 2 } }
local DATA_FRAMES = {
    [0] = { name = "Pad" },
    { name = "Hello", { "hello.version", 1 }, { "hello.incarnation", 8 }, { "hello.session", 8 },
        { "hello.peer_session", 8 }, { "received", 8 }, { "settled", 8 }, { "sent", 8 },
        { "hello.allowance", 4 } },
    { name = "Run", { "run.kind", 1 }, { "srcport", 2 }, { "dstport", 2 }, { "run.len", 2 },
        { "run.datagram_len", 4 }, { "socket", 8 }, { "pin", 8 } },
    { name = "More" },
    { name = "Void", { "srcport", 2 }, { "dstport", 2 }, { "run.len", 2 } },
    { name = "Ack", tells = "received", { "received", 8 }, { "settled", 8 } },
    { name = "Refused", tells = "offset", { "offset", 8 }, { "refusal", 1 } },
    { name = "AckRequest", tells = "offset", { "offset", 8 } },
    { name = "OpenLane", tells = "port", { "lane.port", 2 }, { "lane.id", 4 } },
    { name = "Want", tells = "port", { "lane.port", 2 }, { "lane.limit", 8 } },
    { name = "CloseLane", tells = "port", { "lane.port", 2 } },
    { name = "Watch", WATCH[1], WATCH[2] },
    { name = "Unwatch", WATCH[1], WATCH[2] },
    { name = "SocketClosed", WATCH[1], WATCH[2] },
}
local CONTROL_FRAMES = {
    { name = "Grant", tells = "port", { "lane.port", 2 }, { "lane.id", 4 }, { "lane.limit", 8 } },
    { name = "Probe" },
    { name = "Alive" },
}
for _, frames in ipairs({ DATA_FRAMES, CONTROL_FRAMES }) do
    for _, layout in pairs(frames) do
        layout.size = 1
        for _, it in ipairs(layout) do
            layout.size = layout.size + it[2]
        end
    end
end
local RUN_HEADER = DATA_FRAMES[RUN].size

-- What a message leaves for the next is nil if that is not known, BETWEEN_RUNS, or an open run:
-- { header, left = of its body, skip = of the present datagram, prefix = of the next one's length }.
-- Its skip is nil once the datagrams' bounds are lost. None is changed after its message is read.
local BETWEEN_RUNS = {}

local function run_header(bytes, at)
    return {
        kind = number(bytes, at + 1, 1),
        source = number(bytes, at + 2, 2),
        destination = number(bytes, at + 4, 2),
        body = number(bytes, at + 6, 2),
        datagram = number(bytes, at + 8, 4),
        socket = UInt64.new(number(bytes, at + 16, 4), number(bytes, at + 12, 4)),
    }
end

local function is_sound(header)
    return header.kind >= WHOLE and header.kind <= NEXT and header.body >= 1 and header.body <= MAX_RUN
        and header.datagram <= MAX_DATAGRAM and (header.datagram > 0) == (header.kind == FIRST)
end

-- Runs lie end to end, so a capture that starts inside one can only look for the next header.
local function find_run(bytes, from)
    while true do
        from = bytes:find("\2[\1\2\3]", from + 1)
        if not from or from - 1 + RUN_HEADER + PREFIX > #bytes then
            return nil
        end
        local header = run_header(bytes, from - 1)
        local first = number(bytes, from - 1 + RUN_HEADER, PREFIX)
        local fits = (header.kind == WHOLE and first + PREFIX <= header.body)
            or (header.kind == FIRST and first == header.datagram)
            or (header.kind == NEXT and number(bytes, from - 1 + 20, 4) == 0)
        if fits and is_sound(header) and header.source > 0 and header.socket ~= UInt64.new(0) then
            return from - 1
        end
    end
end

-- Reads the part of a run's body that starts at `at` into `frame`. Returns its end, and what is left.
local function read_body(message, at, run, frame)
    local stop = math.min(message.length, at + run.left)
    local rest = { header = run.header, left = run.left - (stop - at), skip = run.skip, prefix = run.prefix }
    frame.header, frame.pieces, frame.is_unfinished = run.header, {}, rest.left > 0
    while at < stop and rest.skip do
        local piece = { at = at }
        if rest.skip == 0 then
            local wanted = math.min(PREFIX - #rest.prefix, stop - at)
            if at + wanted > #message.bytes then
                rest.skip = nil
                break
            end
            rest.prefix, at = rest.prefix .. message.bytes:sub(at + 1, at + wanted), at + wanted
            if #rest.prefix < PREFIX then
                break
            end
            piece.length = number(rest.prefix, 0, PREFIX)
            rest.skip, rest.prefix = piece.length, ""
        end
        piece.data_at, piece.data_size = at, math.min(rest.skip, stop - at)
        rest.skip, at = rest.skip - piece.data_size, at + piece.data_size
        frame.pieces[#frame.pieces + 1] = piece
    end
    return stop, rest.left > 0 and rest or BETWEEN_RUNS
end

-- Returns the frames of a data channel's message, what it leaves, and what is wrong with it.
local function read_data_frames(message, run)
    local bytes, frames, at = message.bytes, {}, 0
    while at < #bytes do
        local kind = number(bytes, at, 1)
        local layout = DATA_FRAMES[kind]
        if not layout then
            return frames, nil, "unknown frame type " .. kind
        elseif at + layout.size > #bytes then
            return frames, nil, at + layout.size > message.length and "a frame is cut short" or nil
        end
        local frame, stop = { layout = layout, at = at }, at + layout.size
        if kind == 0 then
            stop = (bytes:find(NOT_ZERO, at + 1) or #bytes + 1) - 1
        elseif kind == RUN then
            local header = run_header(bytes, at)
            if not is_sound(header) then
                return frames, nil, "a run's header is illegal"
            end
            local skip = header.kind == NEXT and header.body or 0
            stop, run = read_body(message, stop, { header = header, left = header.body, skip = skip, prefix = "" }, frame)
        elseif kind == MORE and run and run.left then
            stop, run = read_body(message, stop, run, frame)
        elseif kind == MORE then
            stop, run = find_run(bytes, stop) or message.length, nil
        elseif layout.name == "Void" or layout.name == "Hello" then
            run = BETWEEN_RUNS
        end
        frame.size, at = stop - at, stop
        frames[#frames + 1] = frame
    end
    -- The frames that were not captured may have begun a run.
    return frames, at >= message.length and run or nil
end

-- Nil unless the message is control frames and nothing else.
local function read_control_frames(message)
    local frames, at, signs_of_life = {}, 0, 0
    while at < #message.bytes do
        local layout = CONTROL_FRAMES[number(message.bytes, at, 1)]
        -- A long row of twos and threes is the end of somebody's datagram.
        if not layout or signs_of_life > 4 then
            return nil
        end
        signs_of_life = signs_of_life + (layout.size == 1 and 1 or 0)
        frames[#frames + 1] = { layout = layout, at = at, size = layout.size }
        at = at + layout.size
    end
    return at == message.length and frames or nil
end

local function is_management(message)
    return message.length % MAD == 0 and message.bytes:find("^\1[\1\3\129][\1\2]") ~= nil
end

-- A capture seldom has the handshake that says what a channel is for, so its messages have to.
-- Returns the kind of channel, and then as `read_data_frames`.
local function read_message(message, run)
    if not (run and run.left) then
        if is_management(message) then
            return "subnet", {}, BETWEEN_RUNS
        end
        local frames = read_control_frames(message)
        if frames then
            return "control", frames, BETWEEN_RUNS
        end
    end
    return "data", read_data_frames(message, run)
end

-- Session frames: showing -----------------------------------------------------------------------

local RUN_KINDS = { "Whole", "First", "Next" }
local REFUSALS = { "no socket", "another socket than the pin", "too many pings" }

local field = declare(session, "rdsd", {
    { "channel", "string", "Channel" },
    { "frame", "string", "Frame" },
    { "srcport", "uint16", "Source port" },
    { "dstport", "uint16", "Destination port" },
    { "port", "uint16", "Source or destination port" },
    { "socket", "uint64", "Source socket id", base.HEX },
    { "pin", "uint64", "Pinned to socket id", base.HEX },
    { "run.kind", "uint8", "Kind", base.DEC, RUN_KINDS },
    { "run.len", "uint16", "Body length" },
    { "run.datagram_len", "uint32", "Length of the datagram that it begins" },
    { "datagram.len", "uint32", "Datagram length" },
    { "data", "bytes", "Data" },
    { "received", "uint64", "Received" },
    { "settled", "uint64", "Settled" },
    { "sent", "uint64", "Sent" },
    { "offset", "uint64", "Offset" },
    { "refusal", "uint8", "Reason", base.DEC, REFUSALS },
    { "lane.port", "uint16", "Port" },
    { "lane.id", "uint32", "Lane id" },
    { "lane.limit", "uint64", "Limit" },
    { "watch.socket", "uint64", "Watched socket id", base.HEX },
    { "watch.port", "uint16", "Watcher's port" },
    { "hello.version", "uint8", "Version" },
    { "hello.incarnation", "uint64", "Incarnation", base.HEX },
    { "hello.session", "uint64", "Session id", base.HEX },
    { "hello.peer_session", "uint64", "Peer's session id", base.HEX },
    { "hello.allowance", "uint32", "Allowance" },
    { "mad.method", "uint8", "Method", base.HEX },
    { "mad.attribute", "uint16", "Attribute", base.HEX },
})

local unreadable = ProtoExpert.new("rdsd.unreadable", "Not a session frame", expert.group.PROTOCOL, expert.severity.WARN)
local refused = ProtoExpert.new("rdsd.refused", "Datagrams were refused", expert.group.RESPONSE_CODE, expert.severity.NOTE)
session.experts = { unreadable, refused }

-- Adds the datagrams of a Run or a More, and returns the frame's summary.
local function show_run(item, tvb, start, frame)
    local header, mark = frame.header, tvb(start + frame.at, 1)
    if frame.layout.name == "More" then
        add_generated(item, field.srcport, mark, header.source)
        add_generated(item, field.dstport, mark, header.destination)
        add_generated(item, field.socket, mark, header.socket)
    end
    item:add(field.port, mark, header.source):set_hidden()
    item:add(field.port, mark, header.destination):set_hidden()
    local begun, length = 0, nil
    for _, piece in ipairs(frame.pieces) do
        local parent = item
        if piece.length then
            begun, length = begun + 1, piece.length
            parent = item:add(field["datagram.len"], clip(tvb, start + piece.at, piece.data_at - piece.at), length)
        end
        local data = clip(tvb, start + piece.data_at, piece.data_size)
        if data:len() > 0 then
            parent:add(field.data, data)
        end
    end
    local what = "continued"
    if begun > 1 then
        what = begun .. " datagrams"
    elseif begun == 1 then
        what = (header.destination == 0 and "ping " or "") .. string.format("Len=%.0f", length)
    end
    return string.format("%d → %d %s", header.source, header.destination, what)
end

-- Adds a frame, and returns its summary.
local function show_frame(tree, tvb, start, frame)
    local layout, at = frame.layout, start + frame.at
    local item = tree:add(field.frame, clip(tvb, at, frame.size), layout.name)
    add_fields(item, field, layout, tvb, at + 1)
    local summary = layout.name
    if frame.header then
        summary = show_run(item, tvb, start, frame)
        item:append_text(", " .. summary .. (frame.is_unfinished and " (the run goes on)" or ""))
    elseif layout.name == "More" then
        summary = "More of a run whose start is missing"
        item:append_text(" of a run whose start is missing")
    elseif layout.tells and at + layout.size <= tvb:len() then
        summary = string.format("%s %s=%s", summary, layout.tells, tostring(tvb(at + 1, layout[1][2]):uint64()))
    end
    if layout.name == "Refused" then
        item:add_proto_expert_info(refused)
        summary = summary .. " (" .. (REFUSALS[tvb(at + 9, 1):uint()] or "unknown reason") .. ")"
    end
    return summary
end

local METHODS = { [0x01] = "Get", [0x02] = "Set", [0x06] = "Report", [0x12] = "GetTable", [0x15] = "Delete",
    [0x81] = "GetResp", [0x86] = "ReportResp", [0x92] = "GetTableResp", [0x95] = "DeleteResp" }
local MAD_HEADER = { { nil, 3 }, { "mad.method", 1 }, { nil, 12 }, { "mad.attribute", 2 } }

-- Shows the message that lies at `start`, and follows one that left `run`.
local function show_message(tvb, start, message, run, pinfo, root)
    local channel, frames, _, fault = read_message(message, run)
    local tree = root:add(session, clip(tvb, start, message.length))
    add_generated(tree, field.channel, clip(tvb, start, 0), channel)
    local summaries = {}
    for _, frame in ipairs(frames) do
        local summary = show_frame(tree, tvb, start, frame)
        if summary ~= "Pad" then
            summaries[#summaries + 1] = summary
        end
    end
    if channel == "subnet" then
        for at = 0, #message.bytes - 4, MAD do
            add_fields(tree:add(field.frame, clip(tvb, start + at, MAD), "MAD"), field, MAD_HEADER, tvb, start + at)
            summaries[#summaries + 1] = "Subnet " .. (METHODS[number(message.bytes, at + 3, 1)] or "MAD")
        end
    end
    if fault then
        tree:add_proto_expert_info(unreadable, fault)
        summaries[#summaries + 1] = "[" .. fault .. "]"
    end
    set_columns(pinfo, "RDSD", table.concat(summaries, ", "))
end

-- Channels --------------------------------------------------------------------------------------

-- Each direction of each channel, by its addresses and number; and what the first pass found out
-- about a packet, by its frame number.
local channels, findings = {}, {}

function session.init()
    channels, findings = {}, {}
end

local function channel_of(pinfo, id)
    local key = string.format("%s %s %s", tostring(pinfo.net_src), tostring(pinfo.net_dst), id)
    channels[key] = channels[key] or { before = {}, early = {}, packets = {} }
    return channels[key]
end

-- Notes what the message from one PSN to another leaves for the next. One that comes before its
-- predecessor is read again after that, so that loss costs no more than the packets up to the repeat.
local function follow(channel, first, last, message)
    while message do
        local before, next_psn = channel.before[first], (last + 1) % PSNS
        local _, _, after = read_message(message, before)
        channel.early[first] = not (before or after) and { last, message } or nil
        channel.before[next_psn] = after or channel.before[next_psn]
        local waiting = after and channel.early[next_psn] or {}
        first, last, message = next_psn, waiting[1], waiting[2]
    end
end

-- Linux's header --------------------------------------------------------------------------------

local LINUX_HEADER, MAP_BYTES = 48, 8192
local MAP, ACK_REQUIRED, RETRANSMITTED = 0x01, 0x02, 0x04
local EXTENSIONS = { "Version", "RDMA", "RDMA destination", "RDMA bytes", "Paths", "Generation", "Path index",
    "Connection index" }
local EXTENSION_BYTES = { 4, 4, 8, 8, 2, 4, 4, 1 }

local linux_field = declare(linux, "rdsd_linux", {
    { "seq", "uint64", "Sequence number" },
    { "ack", "uint64", "Acknowledged" },
    { "len", "uint32", "Length" },
    { "srcport", "uint16", "Source port" },
    { "dstport", "uint16", "Destination port" },
    { "port", "uint16", "Source or destination port" },
    { "flags", "uint8", "Flags", base.HEX },
    { "flags.map", "bool", "Congestion map", 8, nil, MAP },
    { "flags.ack_required", "bool", "Acknowledgement required", 8, nil, ACK_REQUIRED },
    { "flags.retransmitted", "bool", "Retransmitted", 8, nil, RETRANSMITTED },
    { "credit", "uint8", "Credit" },
    { "checksum", "uint16", "Checksum", base.HEX },
    { "extension", "uint8", "Extension", base.DEC, EXTENSIONS },
    { "extension.value", "uint64", "Value" },
    { "congested", "uint16", "Congested port" },
    { "data", "bytes", "Data" },
})
local LINUX_LAYOUT = { { "seq", 8 }, { "ack", 8 }, { "len", 4 }, { "srcport", 2 }, { "dstport", 2 }, { "flags", 1 },
    { "credit", 1 }, { nil, 4 }, { "checksum", 2 } }

-- Over TCP this is all that there is to find a message's start by.
local function is_linux_header(bytes, at)
    if at + LINUX_HEADER > #bytes or number(bytes, at + 26, 4) ~= 0 then
        return false
    end
    local length, flags = number(bytes, at + 16, 4), number(bytes, at + 24, 1)
    if flags == MAP then
        return length == MAP_BYTES and number(bytes, at + 20, 4) == 0
    end
    local has_known_flags = flags % 32 <= ACK_REQUIRED + RETRANSMITTED and flags < 64 and not has_bit(flags, MAP)
    return has_known_flags and length <= MAX_DATAGRAM and number(bytes, at, 2) == 0
        and number(bytes, at + 8, 2) == 0 and number(bytes, at, 8) > 0 and number(bytes, at + 20, 4) > 0
end

-- Over InfiniBand it has the Internet checksum.
local function has_linux_checksum(bytes)
    if #bytes < LINUX_HEADER or number(bytes, 26, 4) ~= 0 then
        return false
    end
    local sum = 0
    for at = 0, LINUX_HEADER - 2, 2 do
        sum = sum + number(bytes, at, 2)
    end
    return sum > 0 and sum % 65535 == 0
end

local function show_extensions(tree, tvb, at, stop)
    while at < stop do
        local size = EXTENSION_BYTES[tvb(at, 1):uint()]
        if not size or at + 1 + size > stop then
            return
        end
        tree:add(linux_field.extension, tvb(at, 1)):add(linux_field["extension.value"], tvb(at + 1, size))
        at = at + 1 + size
    end
end

-- Returns how many ports it names.
local function show_map(tree, tvb, at)
    local bytes, count = tvb:raw(at, MAP_BYTES), 0
    for after in bytes:gmatch(NOT_ZERO .. "()") do
        local index = after - 2
        for place, bit in ipairs({ 1, 2, 4, 8, 16, 32, 64, 128 }) do
            if has_bit(number(bytes, index, 1), bit) then
                add_generated(tree, linux_field.congested, tvb(at + index, 1), index * 8 + place - 1)
                count = count + 1
            end
        end
    end
    return count
end

-- Shows a whole header at `at`, and the `size` bytes that follow it. Returns its summary.
local function show_linux(tvb, at, size, root)
    local tree = root:add(linux, clip(tvb, at, LINUX_HEADER + size))
    add_fields(tree, linux_field, LINUX_LAYOUT, tvb, at)
    for _, flag in ipairs({ "flags.map", "flags.ack_required", "flags.retransmitted" }) do
        tree:add(linux_field[flag], tvb(at + 24, 1))
    end
    tree:add(linux_field.port, tvb(at + 20, 2)):set_hidden()
    tree:add(linux_field.port, tvb(at + 22, 2)):set_hidden()
    show_extensions(tree, tvb, at + 32, at + LINUX_HEADER)

    local length, flags = tvb(at + 16, 4):uint(), tvb(at + 24, 1):uint()
    local source, destination = tvb(at + 20, 2):uint(), tvb(at + 22, 2):uint()
    local data = clip(tvb, at + LINUX_HEADER, size)
    if flags == MAP and data:len() == MAP_BYTES then
        return "Congestion map, ports=" .. show_map(tree, tvb, at + LINUX_HEADER)
    elseif data:len() > 0 then
        tree:add(linux_field.data, data)
    end
    if flags == MAP then
        return "Congestion map"
    elseif source + destination + length == 0 then
        return "Ack=" .. tostring(tvb(at + 8, 8):uint64())
    end
    return string.format("%d → %d %sSeq=%s Len=%.0f%s", source, destination,
        destination == 0 and "ping " or source == 0 and "pong " or "", tostring(tvb(at, 8):uint64()), length,
        has_bit(flags, RETRANSMITTED) and " [retransmitted]" or "")
end

-- Over InfiniBand, each message is a header and up to 4 KiB.
local function show_linux_fragment(tvb, at, length, pinfo, root)
    if length >= LINUX_HEADER and at + LINUX_HEADER <= tvb:len() then
        set_columns(pinfo, "RDS", show_linux(tvb, at, length - LINUX_HEADER, root))
    end
end

-- The first offset from `at` on where a header seems to be.
local function find_linux_header(bytes, at)
    while not is_linux_header(bytes, at) do
        at = bytes:find(ZERO .. ZERO, at + 2)
        if not at or at - 1 + LINUX_HEADER > #bytes then
            return nil
        end
        at = at - 1
    end
    return at
end

function linux.dissector(tvb, pinfo, root)
    local bytes, length = message_of(tvb, 0, tvb:len()).bytes, tvb:reported_len()
    local may_wait = pinfo.can_desegment > 0 and #bytes == length
    local summaries, at = {}, 0
    while at < #bytes do
        if may_wait and length - at < LINUX_HEADER and number(bytes, at, 1) == 0 then
            pinfo.desegment_offset, pinfo.desegment_len = at, DESEGMENT_ONE_MORE_SEGMENT
            break
        end
        local start = find_linux_header(bytes, at)
        if not start then
            -- The port is also that of the tcp transport, which this does not read from the wire.
            if at == 0 then
                return 0
            end
            break
        end
        local size = number(bytes, start + 16, 4)
        at = start + LINUX_HEADER + size
        if may_wait and at > length then
            pinfo.desegment_offset, pinfo.desegment_len = start, at - length
            break
        end
        summaries[#summaries + 1] = show_linux(tvb, start, size, root)
    end
    if #summaries > 0 then
        -- A segment that ends one message and holds others comes here twice.
        set_columns(pinfo, "RDS", table.concat(summaries, ", ") .. " ")
        pinfo.cols.info:fence()
    end
    return length
end

-- The udp transport -----------------------------------------------------------------------------

local SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_ONLY, ACKNOWLEDGE, UD_SEND = 0x00, 0x01, 0x02, 0x04, 0x11, 0x64
local BTH, AETH, DETH, EXTENSION, CRC = 12, 4, 8, 24, 4
local RESET, SEALED = 0x61, 0x80
local MTU_PROBE, PATH_PROBE, PATH_ECHO = 0x02, 0x04, 0x08

local rc_field = declare(transport, "rdsd_rc", {
    { "opcode", "uint8", "Opcode", base.HEX, { [SEND_FIRST] = "SEND First", [SEND_MIDDLE] = "SEND Middle",
        [SEND_LAST] = "SEND Last", [SEND_ONLY] = "SEND Only", [ACKNOWLEDGE] = "Acknowledge", [UD_SEND] = "CM message" } },
    { "qp", "uint24", "Destination queue pair", base.HEX },
    { "ack_request", "bool", "AckReq", 8, nil, 0x80 },
    { "psn", "uint24", "PSN" },
    { "flags", "uint8", "Flags", base.HEX },
    { "ack_delay", "uint16", "Acknowledgement delay (µs)" },
    { "expected_psn", "uint24", "Expected PSN" },
    { "number", "uint64", "Packet number" },
    { "newest", "uint32", "Newest packet received" },
    { "ecn_marks", "uint16", "Packets received with the ECN mark" },
    { "probed", "uint16", "Length of the last MTU probe received" },
    { "range.missing", "uint16", "PSNs missing" },
    { "range.received", "uint16", "PSNs received" },
    { "repeat_of", "framenum", "Repeats the message in frame" },
    { "sealed", "bool", "Encrypted" },
    { "key", "uint32", "Key's fingerprint", base.HEX },
})
local BTH_LAYOUT = { { "opcode", 1 }, { nil, 4 }, { "qp", 3 }, { "ack_request", 1 }, { "psn", 3 } }
local EXTENSION_LAYOUT = { { nil, 1 }, { "flags", 1 }, { "ack_delay", 2 }, { nil, 1 }, { "expected_psn", 3 },
    { "number", 8 }, { "newest", 4 }, { "ecn_marks", 2 }, { "probed", 2 } }
local RANGE_LAYOUT = { { "range.missing", 2 }, { "range.received", 2 } }

-- Wireshark's own, which knows the CM's messages.
local infiniband = DissectorTable.get("udp.port"):get_dissector(ROCE_PORT)

local function show_bth(tvb, root)
    local tree = root:add(transport, tvb())
    add_fields(tree, rc_field, BTH_LAYOUT, tvb, 0)
    return tree
end

local function pass_on(tvb, pinfo, root)
    -- Its exception for a packet that was cut short would fly past Lua, and leave that broken.
    if tvb:len() < tvb:reported_len() then
        show_bth(tvb, root)
        return set_columns(pinfo, "RoCE", "Cut short by the capture")
    end
    -- It marks what it cannot read, and that is no error of this script.
    pcall(function() infiniband:call(tvb, pinfo, root) end)
    -- For a REQ it puts a LID in place of an address, and RoCE has none.
    pinfo.src, pinfo.dst = pinfo.net_src, pinfo.net_dst
end

-- The length of what lies between a packet's headers, which end at `start`, and its padding.
local function payload_length(tvb, start)
    return tvb:reported_len() - start - CRC - tvb(1, 1):bitfield(2, 2)
end

local function show_acknowledgement(tvb, tree)
    local at = BTH + AETH
    if at + EXTENSION > tvb:len() then
        return "RC Acknowledge"
    end
    local flags, ranges = tvb(at + 1, 1):uint(), tvb(at + 4, 1):uint()
    for index = 0, ranges - 1 do
        add_fields(tree, rc_field, RANGE_LAYOUT, tvb, at + EXTENSION + 4 * index)
    end
    return has_bit(flags, PATH_PROBE) and "Path probe" or has_bit(flags, PATH_ECHO) and "Path echo"
        or has_bit(flags, MTU_PROBE) and "MTU probe"
        or string.format("RC Acknowledge expected=%d%s", tvb(at + 5, 3):uint(), ranges > 0 and " gaps=" .. ranges or "")
end

local function show_send(tvb, pinfo, root, tree)
    local start = BTH + EXTENSION
    local message = message_of(tvb, start, payload_length(tvb, start))
    if #message.bytes == 0 then
        return set_columns(pinfo, "RDSD", "RC SEND")
    end
    local channel, psn = channel_of(pinfo, "udp " .. tvb(5, 3):uint()), tvb(9, 3):uint()
    if not pinfo.visited then
        channel.packets[psn] = channel.packets[psn] or pinfo.number
        follow(channel, psn, psn, message)
    end
    show_message(tvb, start, message, channel.before[psn], pinfo, root)
    if (channel.packets[psn] or pinfo.number) ~= pinfo.number then
        add_generated(tree, rc_field.repeat_of, tvb(9, 3), channel.packets[psn])
        pinfo.cols.info:prepend("[repeat] ")
    end
end

local AFTER_HEADERS = { [SEND_ONLY] = BTH, [ACKNOWLEDGE] = BTH + AETH, [UD_SEND] = BTH + DETH }

function transport.dissector(tvb, pinfo, root)
    local opcode = tvb:len() > 0 and tvb(0, 1):uint()
    local at = AFTER_HEADERS[opcode]
    if not at or tvb:len() <= at or tvb(2, 2):uint() ~= 0xffff then
        return 0
    end
    local is_sealed = tvb(at, 1):uint() >= SEALED
    if opcode == UD_SEND and not is_sealed and tvb:len() == at + MAD + CRC then
        pass_on(tvb, pinfo, root)
        return tvb:len()
    end
    local tree = show_bth(tvb, root)
    if opcode == ACKNOWLEDGE and tvb(BTH, 1):uint() == RESET then
        add_fields(tree, rc_field, { { "number", 8 } }, tvb, at)
        set_columns(pinfo, "RDSD", "Reset: no such queue pair")
    elseif is_sealed then
        add_generated(tree, rc_field.sealed, tvb(at, 1), true)
        add_fields(tree, rc_field, opcode == UD_SEND and { { nil, 4 }, { "key", 4 } } or {}, tvb, at)
        set_columns(pinfo, "RDSD", opcode == UD_SEND and "Encrypted CM message" or "Encrypted packet")
    elseif opcode == UD_SEND then
        set_columns(pinfo, "RDSD", "CM message")
    else
        add_fields(tree, rc_field, EXTENSION_LAYOUT, tvb, at)
        if opcode == ACKNOWLEDGE then
            set_columns(pinfo, "RDSD", show_acknowledgement(tvb, tree))
        else
            show_send(tvb, pinfo, root, tree)
        end
    end
    return tvb:len()
end

-- Standard RoCE ---------------------------------------------------------------------------------

-- Of one message: 16 KiB at the smallest MTU.
local MAX_PACKETS = 64

-- Others' channels share the port. These frames are too particular to be theirs by chance.
local function is_session(message)
    local channel, frames, _, fault = read_message(message, nil)
    for _, frame in ipairs(fault and {} or frames) do
        local name = frame.layout.name
        if frame.header or name == "Grant" or (name == "Ack" and frame.size == message.length)
            or (name == "Hello" and number(message.bytes, frame.at + 1, 1) == 1) then
            return true
        end
    end
    return channel == "subnet"
end

-- The message that ends with the packet `last`, and its first PSN, if all its packets were seen.
local function gather(channel, last)
    local parts, psn = {}, last
    while channel.packets[psn] and #parts < MAX_PACKETS do
        local packet = channel.packets[psn]
        table.insert(parts, 1, packet)
        if packet.is_first then
            local bytes, length, is_cut = {}, 0, false
            for _, part in ipairs(parts) do
                bytes[#bytes + 1] = is_cut and "" or part.bytes
                length, is_cut = length + part.length, is_cut or #part.bytes < part.length
            end
            return { bytes = table.concat(bytes), length = length }, psn
        end
        psn = (psn - 1) % PSNS
    end
end

local function note_roce_packet(tvb, pinfo, opcode)
    local channel, psn = channel_of(pinfo, "roce " .. tvb(5, 3):uint()), tvb(9, 3):uint()
    local packet = message_of(tvb, BTH, math.max(0, payload_length(tvb, BTH)))
    packet.is_first = opcode == SEND_FIRST or opcode == SEND_ONLY
    packet.is_last = opcode == SEND_LAST or opcode == SEND_ONLY
    if packet.is_first and not channel.dialect then
        channel.dialect = has_linux_checksum(packet.bytes) and linux or is_session(packet) and session or nil
    end
    if not channel.dialect then
        return nil
    end
    channel.packets[psn] = packet
    local finding = { channel = channel }
    -- One that was lost may be the last of its message to come.
    for _ = 1, MAX_PACKETS do
        if packet and not packet.is_last then
            psn = (psn + 1) % PSNS
            packet = channel.packets[psn]
        end
    end
    if packet and packet.is_last then
        finding.message, finding.first = gather(channel, psn)
        if finding.message and channel.dialect == session then
            follow(channel, finding.first, psn, finding.message)
        end
    end
    return finding
end

local roce = Proto("rdsd_roce", "rdsd or Linux RDS on standard RoCE")

function roce.dissector(tvb, pinfo, root)
    local opcode = tvb:len() > BTH and tvb(0, 1):uint()
    if not pinfo.visited and opcode and (opcode <= SEND_LAST or opcode == SEND_ONLY) then
        findings[pinfo.number] = note_roce_packet(tvb, pinfo, opcode)
    end
    local finding = opcode and findings[pinfo.number]
    if not finding then
        pass_on(tvb, pinfo, root)
        return tvb:len()
    end
    show_bth(tvb, root)
    local message, is_linux = finding.message, finding.channel.dialect == linux
    set_columns(pinfo, is_linux and "RDS" or "RDSD", "Part of a message")
    if message and #message.bytes > 0 then
        local whole = ByteArray.new(message.bytes, true):tvb("Message")
        if is_linux then
            show_linux_fragment(whole, 0, message.length, pinfo, root)
        else
            show_message(whole, 0, message, finding.channel.before[finding.first], pinfo, root)
        end
    end
    return tvb:len()
end

-- Messages of tcp and verbs, as `rds-cli capture` frames them ------------------------------------

local TAP_HEADER = 16
local tap_field = declare(tapped, "rdsd_tap", {
    { "carrier", "uint8", "Carrier", base.DEC, { "tcp", "verbs" } },
    { "linux", "bool", "Linux's dialect" },
    { "channel", "uint32", "Channel" },
    { "dropped", "uint32", "Packets that the capture has dropped so far" },
})
local TAP_LAYOUT = { { nil, 4 }, { "carrier", 1 }, { "linux", 1 }, { nil, 2 }, { "channel", 4 }, { "dropped", 4 } }

function tapped.dissector(tvb, pinfo, root)
    if tvb:len() < TAP_HEADER or tvb:raw(0, 4) ~= "RDS\1" then
        return 0
    end
    add_fields(root:add(tapped, tvb(0, TAP_HEADER)), tap_field, TAP_LAYOUT, tvb, 0)
    set_columns(pinfo, "RDSD", "Message")
    local message = message_of(tvb, TAP_HEADER, tvb:reported_len() - TAP_HEADER)
    if tvb(5, 1):uint() == 1 then
        show_linux_fragment(tvb, TAP_HEADER, message.length, pinfo, root)
    elseif #message.bytes > 0 then
        if not pinfo.visited then
            -- After a drop it is as if another channel began.
            local channel = channel_of(pinfo, "tap " .. tvb(4, TAP_HEADER - 4):bytes():tohex())
            findings[pinfo.number] = { run = channel.run }
            channel.run = select(3, read_message(message, channel.run))
        end
        show_message(tvb, TAP_HEADER, message, (findings[pinfo.number] or {}).run, pinfo, root)
    end
    return tvb:len()
end

DissectorTable.get("udp.port"):add(DEFAULT_PORT, transport)
DissectorTable.get("udp.port"):add(ROCE_PORT, roce)
DissectorTable.get("tcp.port"):add(DEFAULT_PORT, linux)
DissectorTable.get("ip.proto"):add(TAP_PROTOCOL, tapped)
