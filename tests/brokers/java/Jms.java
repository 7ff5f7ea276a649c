import com.fasterxml.jackson.databind.ObjectMapper;
import jakarta.jms.*;
import java.io.Serializable;
import java.util.ArrayList;
import java.util.Base64;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.apache.activemq.ActiveMQConnectionFactory;

/** Jms URL USER PASSWORD send|receive QUEUE: JSON in, JSON out, with bytes as {"$bytes": base64}. */
@SuppressWarnings("unchecked")
public class Jms {
    public static void main(String[] args) throws Exception {
        var json = new ObjectMapper();
        Object request = json.readValue(System.in, Object.class);
        var factory = new ActiveMQConnectionFactory(args[1], args[2], args[0]);
        factory.setTrustedPackages(List.of("java.lang", "java.util"));
        try (Connection connection = factory.createConnection()) {
            connection.start();
            Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            Queue queue = session.createQueue(args[4]);
            System.out.write(json.writeValueAsBytes(args[3].equals("send")
                    ? send(session, queue, (List<Map<String, Object>>) request)
                    : receive(session, queue, (Map<String, Integer>) request)));
            System.out.flush();
        }
    }

    static List<String> send(Session session, Queue queue, List<Map<String, Object>> specs) throws JMSException {
        String to = queue.getQueueName();
        MessageProducer producer = session.createProducer(to.startsWith("/topic/") ? session.createTopic(to.substring(7)) : queue);
        var ids = new ArrayList<String>();
        for (var spec : specs) {
            Message message = create(session, (String) spec.getOrDefault("kind", "text"), unpack(spec.get("body")));
            for (var property : entries(spec.get("properties")).entrySet()) {
                message.setObjectProperty(property.getKey(), property.getValue());
            }
            message.setJMSCorrelationID((String) spec.get("correlation_id"));
            message.setJMSType((String) spec.get("type"));
            if (spec.get("reply_to") instanceof String name) message.setJMSReplyTo(session.createQueue(name));
            if (spec.get("group") instanceof String group) message.setStringProperty("JMSXGroupID", group);
            int priority = spec.get("priority") instanceof Integer given ? given : Message.DEFAULT_PRIORITY;
            producer.send(message, DeliveryMode.PERSISTENT, priority, 0);
            ids.add(message.getJMSMessageID());
        }
        return ids;
    }

    static Message create(Session session, String kind, Object body) throws JMSException {
        switch (kind) {
            case "text":
                return session.createTextMessage((String) body);
            case "bytes":
                BytesMessage bytes = session.createBytesMessage();
                if (body != null) bytes.writeBytes((byte[]) body);
                return bytes;
            case "map":
                MapMessage map = session.createMapMessage();
                for (var entry : entries(body).entrySet()) map.setObject(entry.getKey(), unpack(entry.getValue()));
                return map;
            case "object":
                return session.createObjectMessage((Serializable) body);
            case "stream":
                StreamMessage stream = session.createStreamMessage();
                if (body instanceof List<?> values) for (Object value : values) stream.writeObject(unpack(value));
                else if (body != null) stream.writeObject(body);
                return stream;
            case "empty":
                return session.createMessage();
            default:
                throw new IllegalArgumentException("unknown kind " + kind);
        }
    }

    static List<Object> receive(Session session, Queue queue, Map<String, Integer> request) throws JMSException {
        // No prefetch, so that messages beyond the count are not marked as redelivered.
        MessageConsumer consumer =
                session.createConsumer(session.createQueue(queue.getQueueName() + "?consumer.prefetchSize=0"));
        var messages = new ArrayList<Object>();
        while (messages.size() < request.get("count")) {
            Message message = consumer.receive(Math.max(1, request.get("timeout")));
            if (message == null) break;
            messages.add(describe(message));
        }
        return messages;
    }

    static Map<String, Object> describe(Message message) throws JMSException {
        String kind = "empty";
        Object body = null;
        if (message instanceof TextMessage text) {
            kind = "text";
            body = text.getText();
        } else if (message instanceof BytesMessage bytes) {
            kind = "bytes";
            body = new byte[(int) bytes.getBodyLength()];
            bytes.readBytes((byte[]) body);
        } else if (message instanceof MapMessage map) {
            kind = "map";
            var fields = new LinkedHashMap<String, Object>();
            for (String name : names(map.getMapNames())) fields.put(name, pack(map.getObject(name)));
            body = fields;
        } else if (message instanceof ObjectMessage object) {
            kind = "object";
            body = object.getObject();
        } else if (message instanceof StreamMessage stream) {
            kind = "stream";
            try {
                body = stream.readObject();
            } catch (MessageEOFException empty) {
                body = null;
            }
        }
        var properties = new LinkedHashMap<String, Object>();
        for (String name : names(message.getPropertyNames())) properties.put(name, message.getObjectProperty(name));
        // The client lists these itself; without them, what was sent compares equal to what is received.
        properties.keySet().removeAll(List.of("JMSXGroupID", "JMSXDeliveryCount"));
        properties.remove("JMSXGroupSeq", 0);

        var out = new LinkedHashMap<String, Object>();
        out.put("id", message.getJMSMessageID());
        out.put("kind", kind);
        out.put("body", pack(body));
        out.put("properties", properties);
        out.put("correlation_id", message.getJMSCorrelationID());
        Destination replyTo = message.getJMSReplyTo();
        out.put("reply_to", replyTo instanceof Queue q ? q.getQueueName() : replyTo == null ? null : replyTo.toString());
        out.put("type", message.getJMSType());
        out.put("group", message.getStringProperty("JMSXGroupID"));
        out.put("priority", message.getJMSPriority());
        out.put("persistent", message.getJMSDeliveryMode() == DeliveryMode.PERSISTENT);
        out.put("expiration", message.getJMSExpiration());
        return out;
    }

    static List<String> names(java.util.Enumeration<?> names) {
        return (List<String>) Collections.list(names);
    }

    static Map<String, Object> entries(Object value) {
        return value == null ? Map.of() : (Map<String, Object>) value;
    }

    static Object pack(Object value) {
        return value instanceof byte[] bytes ? Map.of("$bytes", Base64.getEncoder().encodeToString(bytes)) : value;
    }

    static Object unpack(Object value) {
        return value instanceof Map<?, ?> map && map.get("$bytes") instanceof String text
                ? Base64.getDecoder().decode(text)
                : value;
    }
}
