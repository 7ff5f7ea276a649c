<beans xmlns="http://www.springframework.org/schema/beans"
       xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
       xsi:schemaLocation="http://www.springframework.org/schema/beans http://www.springframework.org/schema/beans/spring-beans.xsd
                           http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">

  <bean class="org.springframework.context.support.PropertySourcesPlaceholderConfigurer"/>

  <!-- Forwards the queues named network.* to the broker at NEAR_URL while that one has a consumer for them. -->
  <broker xmlns="http://activemq.apache.org/schema/core" brokerName="far" persistent="false" useJmx="false">
    <networkConnectors>
      <networkConnector uri="static:(${NEAR_URL})" userName="bridge" password="bridge-secret">
        <dynamicallyIncludedDestinations><queue physicalName="network.>"/></dynamicallyIncludedDestinations>
      </networkConnector>
    </networkConnectors>

    <transportConnectors>
      <transportConnector name="stomp" uri="stomp://${BROKER_HOST}:${ACTIVEMQ_PORT}"/>
    </transportConnectors>
  </broker>
</beans>
